#!lua flags=allow-oom
-- Takes an idle slot out of service for work that is no job, or puts one back. So do loans that have run out.
-- Arguments: backend; and borrow_ms to borrow a slot for so long, or returned to give that slot back.
-- Result: slot, the borrowed one, which is the idle slot that holds least.
local now = require('store.clock').now
local script = require('store.script')
local dispatch = require('scheduler.dispatch')
local placement = require('scheduler.placement')
local slots = require('scheduler.slots')
local call = redis.call

local args = script.args()
local loans = K.snapshot_lock .. 'loans:' .. args.backend
if args.returned then call('ZADD', loans, 'XX', 0, args.returned) end
for _, number in ipairs(call('ZRANGEBYSCORE', loans, 0, now)) do
  call('ZREM', loans, number)
  slots.put_in_service(args.backend, number)
  dispatch.all()
end

local least
for _, slot in ipairs(args.borrow_ms and placement.candidate_slots({ args.backend }) or {}) do
  if not least or slot.tokens < least.tokens then least = slot end
end
if least then
  call('ZREM', K.free .. args.backend, least.number)
  call('HDEL', K.slot_caches .. args.backend, least.number)
  call('ZADD', loans, now + args.borrow_ms, least.number)
end
return script.result({ slot = least and tonumber(least.number) })
