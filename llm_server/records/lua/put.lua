#!lua
-- Store a record, or replace one that is not listed yet.
-- Arguments: record (NewRecord, base.py), version, and fields (name -> Blob) or staged (the key of a hash of them).
-- Result: outcome (PutOutcome, base.py).
local records = require('records.records')
local script = require('store.script')
local staging = require('store.staging')
local args = script.args()
local record = args.record
local id, account, quota = record.id, record.account, record.quota
local kind, key = records.kind(id), records.key(id)

local function outcome(name) return script.result({ outcome = name }) end

if redis.call('EXISTS', K.account .. account) == 0 then return outcome('account_deleted') end
if record.required_lease and not records.lease_is_held(record.required_lease) then return outcome('lease_lost') end
local listed, old_size = unpack(redis.call('HMGET', key, 'listed', 'size'))
if listed then return outcome('stored') end
if record.parent and redis.call('HGET', records.key(record.parent), 'account') ~= account then
  return outcome('parent_missing')
end
if record.lease_token then
  if records.total(kind, account, 'active') >= quota.active then return outcome('too_many_active') end
  if records.total(kind, account, 'reserved') + record.size > quota.bytes then return outcome('too_many_bytes') end
end
local over_quota
if redis.call('ZCARD', kind.index .. account) >= quota.count then over_quota = 'too_many_records' end
if records.total(kind, account, 'bytes') + record.size - (tonumber(old_size) or 0) > quota.bytes then
  over_quota = 'too_many_bytes'
end
if over_quota and not record.may_exceed_quota then return outcome(over_quota) end

if args.staged then
  local old = redis.call('HGETALL', key)
  staging.commit(args.staged, key)
  for i = 1, #old, 2 do redis.call('HSETNX', key, old[i], old[i + 1]) end
end
redis.call('HSET', key, 'account', account, 'version', args.version)
for name, blob in pairs(args.fields) do redis.call('HSET', key, name, script.blob(blob)) end
records.resize(id, record.size)
if not record.hidden then
  redis.call('HSET', key, 'listed', 1)
  redis.call('ZADD', kind.index .. account, 0, id)
end
if record.parent then
  redis.call('HSET', key, 'parent', record.parent)
  redis.call('HINCRBY', records.key(record.parent), 'holds', 1)
end
if record.lease_token then
  redis.call('HSET', key, 'reserved', record.size)
  records.add_to_total(kind, account, 'active', 1)
  records.add_to_total(kind, account, 'reserved', record.size)
  records.grant_lease(id, record.lease_token)
else
  records.set_expiry(id, record.ttl_seconds or 0)
end
return outcome(over_quota and 'stored_over_quota' or 'stored')
