#!lua flags=allow-oom
-- A worker says how it found a backend.
-- ARGV: the backend; its EngineInfo, or '' if it is down; its slots, or else what is wrong.
-- Result: 1 if a model still routes to the backend or a job holds one of its slots.
--include dispatch
local id, info = ARGV[1], ARGV[2]
local backend = K.backend .. id
call('ZADD', K.backends, now, id)
if info == '' then
  call('HSET', backend, 'up_until', 0, 'error', ARGV[3], 'error_at', now)
  call('DEL', K.holds .. id)
else
  local slots, old = tonumber(ARGV[3]), call('HMGET', backend, 'info', 'slots')
  call('HSET', backend, 'up_until', now + LEASE)
  if old[1] ~= info then
    call('HSET', backend, 'info', info, 'slots', slots)
    call('SET', K.backends_version, clock[1] .. clock[2])
    call('DEL', K.holds .. id)
    for slot = 0, math.max(slots, tonumber(old[2]) or 0) - 1 do
      if slot >= slots then
        call('ZREM', K.free .. id, slot)
      elseif call('HEXISTS', K.busy .. id, slot) == 0 then
        call('ZADD', K.free .. id, 'NX', slot, slot)
      end
    end
  end
  dispatch_all()
end

for _, route in ipairs(call('HVALS', K.routes)) do
  if string.find(route, id, 1, true) then return 1 end
end
return call('EXISTS', K.busy .. id)
