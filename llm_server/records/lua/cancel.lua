#!lua flags=allow-oom
-- Mark an active record as cancelled, and move its lease from its driver to the caller.
-- Arguments: lease (the new one).
-- Result: cancelled, which is false if the record has finished or was cancelled before.
local clock = require('store.clock')
local records = require('records.records')
local script = require('store.script')
local lease = script.args().lease
local key = records.key(lease.id)

local cancelled = redis.call('HEXISTS', key, 'driver') == 1
  and redis.call('HSETNX', key, 'cancel', math.floor(clock.now / 1000)) == 1
if cancelled then records.grant_lease(lease.id, lease.token) end
return script.result({ cancelled = cancelled })
