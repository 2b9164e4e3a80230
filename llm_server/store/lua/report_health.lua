#!lua flags=allow-oom
-- A worker says how it found a backend. It is up for as long as any worker vouches for it.
-- ARGV: the backend; the worker; its EngineInfo, or '' if it is down; its slots, or else what is wrong.
-- Result: 1 if a model still routes to the backend or a job holds one of its slots.
--include ending
local id, worker, info = ARGV[1], ARGV[2], ARGV[3]
local backend, vouched = K.backend .. id, K.vouched .. id
call('ZADD', K.backends, now, id)
call('ZREMRANGEBYSCORE', vouched, '-inf', now)
if info == '' then
  call('ZREM', vouched, worker)
  local latest = call('ZRANGE', vouched, -1, -1, 'WITHSCORES')[2]
  call('HSET', backend, 'up_until', latest or 0, 'error', ARGV[4], 'error_at', now)
  if not latest then
    call('DEL', K.holds .. id)
    -- No worker will take the jobs that have its slots but have not started, so they go back in line.
    for _, unclaimed in ipairs(call('LRANGE', K.queue .. id, 0, -1)) do retry(load_job(unclaimed), nil, NOTHING) end
  end
else
  local slots, old = tonumber(ARGV[4]), call('HMGET', backend, 'info', 'slots')
  call('ZADD', vouched, now + LEASE, worker)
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
end
dispatch_all()

for _, route in ipairs(call('HVALS', K.routes)) do
  if string.find(route, id, 1, true) then return 1 end
end
return call('EXISTS', K.busy .. id)
