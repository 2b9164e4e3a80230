#!lua
-- Does nothing. A script with no flags is refused by a Redis that is out of memory, as admit.lua is.
-- ARGV: none. Result: none.
