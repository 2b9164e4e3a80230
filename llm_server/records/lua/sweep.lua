#!lua flags=allow-oom
-- Take over the lapsed leases of one kind of record, and drop the records that have expired.
-- Arguments: kind, token (for the new leases).
-- Result: leased (ids), erased.
local clock = require('store.clock')
local records = require('records.records')
local script = require('store.script')
local args = script.args()
local kind = records.kinds[args.kind]

local function due(key) return redis.call('ZRANGEBYSCORE', key, '-inf', clock.now, 'LIMIT', 0, records.MAX_PER_CALL) end

local leased = {}
for _, id in ipairs(due(kind.active)) do
  if redis.call('EXISTS', records.key(id)) == 1 then
    records.grant_lease(id, args.token)
    leased[#leased + 1] = id
  else
    redis.call('ZREM', kind.active, id)
  end
end
for _, id in ipairs(due(kind.expiry)) do records.drop(id) end
-- Files have no drivers to sweep them, so they expire with the batches.
if kind == records.kinds.batch then
  for _, id in ipairs(due(records.kinds.file.expiry)) do records.drop(id) end
end
return script.result({ leased = leased, erased = records.erased })
