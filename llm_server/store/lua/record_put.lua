#!lua
-- Store a record, or replace one that is not listed yet.
-- ARGV: a Placing (records.py); then field, value, ...
-- Result: 'stored', 'crowded' (stored, and older ones must go), or why not: 'account', 'lease',
--         'parent', 'count', 'bytes', 'active'.
--include record
local new = cjson.decode(ARGV[1])
local id, account, quota = new.id, new.account, new.quota
local kind, key = kind_of(id), key_of(id)

if call('EXISTS', K.account .. account) == 0 then return 'account' end
if new.under and not drives(new.under.id, new.under.token) then return 'lease' end
local old = call('HMGET', key, 'listed', 'size')
if old[1] then return 'stored' end
if new.parent and call('HGET', key_of(new.parent), 'account') ~= account then return 'parent' end
if new.driver then
  if total(kind, account, 'active') >= quota.active then return 'active' end
  if total(kind, account, 'reserved') + new.size > quota.bytes then return 'bytes' end
end
local over
if call('ZCARD', kind.index .. account) >= quota.count then over = 'count' end
if total(kind, account, 'bytes') + new.size - (tonumber(old[2]) or 0) > quota.bytes then over = 'bytes' end
if over and not new.forced then return over end

call('HSET', key, 'account', account, unpack(ARGV, 2))
resize(id, new.size)
if not new.hidden then
  call('HSET', key, 'listed', 1)
  call('ZADD', kind.index .. account, 0, id)
end
if new.parent then
  call('HSET', key, 'parent', new.parent)
  call('HINCRBY', key_of(new.parent), 'holds', 1)
end
if new.driver then
  call('HSET', key, 'reserved', new.size)
  tally(kind, account, 'active', 1)
  tally(kind, account, 'reserved', new.size)
  lease(id, new.driver)
else
  call('ZADD', kind.expiry, now + math.ceil(new.seconds * 1000), id)
end
return over and 'crowded' or 'stored'
