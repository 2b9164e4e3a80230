#!lua flags=allow-oom
-- Clear up after all that has expired. Every web and worker process runs this each second.
-- ARGV: none. Result: 1 if there is more to do.
--include ending
--include cache
local MOST = 200 -- of each kind in one call, so that other clients of Redis get their turn
local OUTAGE = 10000 -- how long jobs wait for one of their backends to come back
local FORGOTTEN = 3600000 -- how long a backend that no worker checks is remembered
local more = 0

local function due(key, time)
  local members = call('ZRANGEBYSCORE', key, '-inf', time, 'LIMIT', 0, MOST)
  if #members == MOST then more = 1 end
  return members
end

local function trouble(code, message) return { status = 503, code = code, message = message, retry_after = 1 } end

for _, web in ipairs(due(K.webs, now)) do
  local requests = call('HRANDFIELD', K.web .. web, MOST, 'WITHVALUES')
  for i = 1, #requests, 2 do
    local job = load_job(requests[i + 1])
    if job then leave(job, requests[i], trouble('web_lost', 'The web process lost touch with Redis. Try again.')) end
    call('HDEL', K.web .. web, requests[i])
  end
  if call('EXISTS', K.web .. web) == 1 then more = 1 else call('ZREM', K.webs, web) end
end

for _, id in ipairs(due(K.leases, now)) do
  local job = load_job(id)
  local outcome = { prompt = 0, completion = 0, cached = 0, hold = job.state == 'running' and '' or nil }
  retry(job, trouble('worker_lost', 'The worker stopped before the reply was whole. Try again.'), outcome)
end

-- A job is due when its first waiter is. Time spent running before a restart does not count as waiting.
for _, id in ipairs(due(K.waiting, now)) do
  local job, waiters, earliest = load_job(id), call('HGETALL', K.waiters .. id), nil
  for i = 1, #waiters, 2 do
    local who = details(waiters[i + 1])
    local deadline = who.max_wait and math.max(who.created, job.restarted or 0) + who.max_wait
    if deadline and deadline <= now then
      local message = 'No slot came free in ' .. who.max_wait / 1000 .. ' s (max_wait_seconds). Try again.'
      leave(job, waiters[i], trouble('queue_timeout', message))
    elseif deadline then
      earliest = math.min(earliest or deadline, deadline)
    end
  end
  if call('ZADD', K.waiting, 'XX', 'CH', earliest or '+inf', id) == 1 then
    job.deadline = earliest
    save_job(job)
  end
end

local wanted = {}
for _, line in ipairs(lines_in(nil)) do
  wanted[line.model] = true
  if #backends_for(line) > 0 then
    call('HDEL', K.outages, line.name)
  elseif call('HSETNX', K.outages, line.name, now) == 0 and now - call('HGET', K.outages, line.name) > OUTAGE then
    for _ = 1, MOST do
      local account = call('ZRANGE', K.line .. line.name, 0, 0)[1]
      if not account then break end
      local job = load_job(call('ZRANGE', lane_of(line.name, account), 0, 0)[1])
      dismiss(job, trouble('no_backend', 'No engine for this model is up. Try again later.'))
    end
    if call('EXISTS', K.line .. line.name) == 1 then more = 1 end
  end
end

-- A model that was taken out of the settings keeps its backends until its last job has started.
for _, model in ipairs(call('ZRANGEBYSCORE', K.routed, '-inf', now - LEASE)) do
  if not wanted[model] then
    call('ZREM', K.routed, model)
    call('HDEL', K.routes, model)
  end
end

for _, backend in ipairs(due(K.backends, now - FORGOTTEN)) do
  call('ZREM', K.backends, backend)
  call('DEL', K.backend .. backend, K.free .. backend, K.holds .. backend, K.vouched .. backend)
end
for _, entry in ipairs(due(K.cache_expiry, now)) do forget(entry) end
call('ZREMRANGEBYSCORE', K.workers, '-inf', now)
dispatch_all()
post()
return more
