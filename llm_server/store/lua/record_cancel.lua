#!lua flags=allow-oom
-- Mark an active record as cancelled, and take its lease from whoever drives it.
-- ARGV: id; the new token. Result: 1, or 0 if it has finished or was cancelled before.
--include record
local id = ARGV[1]
if call('HEXISTS', key_of(id), 'driver') == 0 or call('HSETNX', key_of(id), 'cancel', clock[1]) == 0 then return 0 end
lease(id, ARGV[2])
return 1
