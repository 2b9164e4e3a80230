#!lua flags=no-writes
-- The jobs on which an account's requests may be waiting.
-- Arguments: account, or none for every account's.
-- Result: jobs, in the order in which to cancel them, so that none of the account's takes a slot that is freed:
-- its waiting jobs, those that anybody has joined, and all that have a slot.
local script = require('store.script')
local queues = require('scheduler.queues')
local call = redis.call

local account, ids = script.args().account, {}
local function add(some)
  for _, id in ipairs(some) do ids[#ids + 1] = id end
end
if account then
  for _, queue in ipairs(queues.in_pool(nil)) do add(call('ZRANGE', queues.account_key(queue.name, account), 0, -1)) end
else
  add(call('ZRANGE', K.waiting, 0, -1))
end
add(call('SMEMBERS', K.joined))
add(call('ZRANGE', K.leases, 0, -1))
return script.result({ jobs = ids })
