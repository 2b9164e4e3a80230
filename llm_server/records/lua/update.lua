#!lua
-- Change an active record, if the caller still has its lease.
-- Arguments: lease, fields (name -> Blob; none if the caller sets them), added_bytes,
--   events (a Blob to append, if any), and
--   finish_ttl_seconds: above 0, the record is finished and then kept for so long.
-- Result: lease_lost, or else account_bytes (all that its account has stored) and erased.
local records = require('records.records')
local script = require('store.script')
local args = script.args()
if not records.lease_is_held(args.lease) then return script.result({ lease_lost = true }) end

local id = args.lease.id
local kind, key = records.kind(id), records.key(id)
local account, old_size = unpack(redis.call('HMGET', key, 'account', 'size'))
local size = old_size + args.added_bytes
for name, blob in pairs(args.fields or {}) do redis.call('HSET', key, name, script.blob(blob)) end
if args.events then redis.call('RPUSH', kind.events .. id, script.blob(args.events)) end
if args.finish_ttl_seconds > 0 then
  size = size - redis.call('HSTRLEN', key, 'request') -- deactivating deletes that field
  records.deactivate(id)
  records.set_expiry(id, args.finish_ttl_seconds)
  -- A finished batch no longer needs its input, and its results have become files.
  if kind == records.kinds.batch then
    size = 0
    records.erase(records.release_parent(id))
  end
end
records.resize(id, size)
return script.result({ account_bytes = records.total(kind, account, 'bytes'), erased = records.erased })
