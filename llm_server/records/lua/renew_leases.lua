#!lua flags=allow-oom
-- Renew the leases of active records or, with `release`, let them lapse now for another process to take.
-- Arguments: leases, release.
-- Result: lost (the ids whose lease the caller no longer has).
local clock = require('store.clock')
local records = require('records.records')
local script = require('store.script')
local args = script.args()

local lost = {}
for _, lease in ipairs(args.leases) do
  if records.lease_is_held(lease) then
    redis.call('ZADD', records.kind(lease.id).active, args.release and 0 or clock.now + CONST.LEASE_MS, lease.id)
  else
    lost[#lost + 1] = lease.id
  end
end
return script.result({ lost = lost })
