#!lua flags=allow-oom
-- Take an idle slot out of service, to be emptied, or put one back. One whose borrower died goes back too.
-- ARGV: the backend; 'borrow' and for how long, or 'return' and the slot, or 'look'.
-- Result: the borrowed slot, which is the idle one that holds least, or nil.
--include dispatch
local backend, action = ARGV[1], ARGV[2]
local loans = K.state_lock .. 'loans:' .. backend
if action == 'return' then call('ZADD', loans, 'XX', 0, ARGV[3]) end
for _, slot in ipairs(call('ZRANGEBYSCORE', loans, 0, now)) do
  call('ZREM', loans, slot)
  local exists = tonumber(slot) < (tonumber(call('HGET', K.backend .. backend, 'slots')) or 0)
  if exists and call('HEXISTS', K.busy .. backend, slot) == 0 then call('ZADD', K.free .. backend, 'NX', 0, slot) end
  dispatch_all()
end
if action ~= 'borrow' then return nil end
local least
for _, slot in ipairs(free_slots({ backend })) do
  if not least or slot.held < least.held then least = slot end
end
if not least then return nil end
call('ZREM', K.free .. backend, least.number)
call('HDEL', K.holds .. backend, least.number)
call('ZADD', loans, now + ARGV[3], least.number)
return tonumber(least.number)
