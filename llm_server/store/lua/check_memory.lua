#!lua
-- Does nothing. A Redis that is out of memory refuses any script without flags: this one, as it does admit.lua.
