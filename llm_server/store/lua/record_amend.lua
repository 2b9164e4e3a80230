#!lua
-- A driver's change to its record.
-- ARGV: id; token; bytes to add to its size; events to append, or ''; if this finishes it, the seconds
--       for which it is kept, else 0; then field, value, ...
-- Result: {the bytes that its account now has stored, erased id...}, or nil if the lease is lost.
--include record
local id, events, seconds = ARGV[1], ARGV[4], tonumber(ARGV[5])
if not drives(id, ARGV[2]) then return nil end
local kind, key = kind_of(id), key_of(id)
local row = call('HMGET', key, 'account', 'size')
local size = row[2] + ARGV[3]
if #ARGV > 5 then call('HSET', key, unpack(ARGV, 6)) end
if events ~= '' then call('RPUSH', kind.events .. id, events) end
if seconds > 0 then
  size = size - call('HSTRLEN', key, 'request')
  deactivate(id)
  call('ZADD', kind.expiry, now + math.ceil(seconds * 1000), id)
  -- A finished batch no longer needs its input, and its results have become files.
  if kind == KINDS.batch then
    size = 0
    erase(let_go(id))
  end
end
resize(id, size)
return { total(kind, row[1], 'bytes'), unpack(erased) }
