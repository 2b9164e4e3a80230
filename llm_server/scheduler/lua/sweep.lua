#!lua flags=allow-oom
-- Clears up after all that has expired. Every web and worker process runs this each second.
-- Result: more, if it should run again at once.
local now = require('store.clock').now
local event_log = require('store.event_log')
local script = require('store.script')
local replies = require('cache.replies')
local backends = require('scheduler.backends')
local dispatch = require('scheduler.dispatch')
local failures = require('scheduler.failures')
local jobs = require('scheduler.jobs')
local loading = require('scheduler.loading')
local messages = require('scheduler.messages')
local queues = require('scheduler.queues')
local requests = require('scheduler.requests')
local retries = require('scheduler.retries')
local waiters = require('scheduler.waiters')
local call = redis.call

local MOST = 200 -- of each kind in one call, so that other clients of Redis get their turn
local OUTAGE_MS = 10000 -- how long jobs wait for one of their backends to come back
local PAUSED_OUTAGE_MS = 300000 -- the same for replies that have begun: long enough for an engine to restart
local FORGOTTEN_MS = 3600000 -- how long a backend that no worker checks is remembered
local more = false

local function due(key, time)
  local members = call('ZRANGEBYSCORE', key, '-inf', time, 'LIMIT', 0, MOST)
  more = more or #members == MOST
  return members
end

local function end_requests_of_dead_web_processes()
  for _, web in ipairs(due(K.webs, now)) do
    for _, request in ipairs(call('HRANDFIELD', K.web .. web, MOST)) do
      requests.leave_from(web, request, failures.WEB_LOST)
    end
    event_log.remove_readers(web, MOST)
    if call('EXISTS', K.web .. web, K.log_readers .. web) > 0 then more = true else call('ZREM', K.webs, web) end
  end
end

local function take_back_expired_leases()
  for _, id in ipairs(due(K.leases, now)) do
    local job = jobs.load(id) -- it may have ended with another part of the same job
    if job and (job.state == 'leased' or job.state == 'running') then
      retries.recover(job, failures.WORKER_LOST, { slot_cache = job.state == 'running' and '' or nil })
    end
  end
end

-- A job is due when its first waiter is. Time spent running before a restart does not count as waiting.
local function end_requests_that_waited_too_long()
  for _, id in ipairs(due(K.waiting, now)) do
    local job, earliest = jobs.load(id), nil
    for _, waiter in ipairs(waiters.all(id)) do
      local requester = waiters.requester(waiter)
      local deadline = requester.max_wait and math.max(requester.created, job.restarted or 0) + requester.max_wait
      if deadline and deadline <= now then
        local is_loading = #backends.usable_for(job) == 0 and #backends.fit_for(job, 'loading') > 0
        requests.leave(job, waiter, failures.queue_timeout(requester.max_wait, is_loading))
      elseif deadline then
        earliest = math.min(earliest or deadline, deadline)
      end
    end
    if job.state == 'waiting' then
      job.deadline = earliest
      call('ZADD', K.waiting, earliest or '+inf', id)
      jobs.save(job)
    end
  end
end

local function end_jobs_without_a_backend()
  for _, queue in ipairs(queues.in_pool(nil)) do
    call('HSETNX', K.outages, queue.name, now)
    -- A queue may have emptied meanwhile, with another part of the same job.
    if #backends.usable_for(queue) > 0 or backends.cold_for(queue)[1] or call('EXISTS', K.queue .. queue.name) == 0 then
      call('HDEL', K.outages, queue.name)
    elseif now - call('HGET', K.outages, queue.name) > (queue.paused and PAUSED_OUTAGE_MS or OUTAGE_MS) then
      for _ = 1, MOST do
        local id = queues.ids(queue, 1)[1]
        if not id then break end
        requests.fail_all(jobs.load(id), failures.NO_BACKEND)
      end
      more = more or queues.ids(queue, 1)[1] ~= nil
    end
  end
end

local function forget_removed_models_and_backends()
  for _, model in ipairs(due(K.routed, now - CONST.LEASE_MS)) do
    call('ZREM', K.routed, model)
    call('HDEL', K.routes, model)
  end
  for _, id in ipairs(due(K.backends, now - FORGOTTEN_MS)) do
    if loading.keeps(id) then
      call('ZADD', K.backends, now, id)
    else
      call('ZREM', K.backends, id)
      call('DEL', K.backend .. id, K.free .. id, K.slot_caches .. id, K.health_reports .. id)
    end
  end
end

end_requests_of_dead_web_processes()
for _, launcher in ipairs(due(K.launchers, now)) do loading.abandon(launcher) end
take_back_expired_leases()
end_requests_that_waited_too_long()
end_jobs_without_a_backend()
forget_removed_models_and_backends()
for _, entry in ipairs(due(K.cache_expiry, now)) do replies.delete(entry) end
call('ZREMRANGEBYSCORE', K.workers, '-inf', now)
dispatch.all()
messages.flush()
return script.result({ more = more })
