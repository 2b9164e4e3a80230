-- Requests joining and leaving a job.
local ledger = require('usage.ledger')
local failures = require('scheduler.failures')
local jobs = require('scheduler.jobs')
local messages = require('scheduler.messages')
local parts = require('scheduler.parts')
local payloads = require('scheduler.payloads')
local states = require('scheduler.states')
local waiters = require('scheduler.waiters')
local call = redis.call
local requests = {}

-- A job that others have joined counts its waiters at each priority, and waits at the highest.
local function count_priority(job, priority, step)
  job.priorities[tostring(priority)] = (job.priorities[tostring(priority)] or 0) + step
  local highest = jobs.highest_priority(job)
  for _, part in ipairs(highest and parts.unfinished(job) or {}) do
    if jobs.is_queued(part) and highest ~= part.priority then states.move(part, highest) end
  end
end

-- A request shares the job that an identical one has made.
function requests.join(job, request, web, streams, requester)
  waiters.add(job.id, request, web, streams, requester)
  call('SADD', K.joined, job.id)
  if requester.max_wait then
    job.deadline = math.min(job.deadline or math.huge, requester.created + requester.max_wait)
  end
  if job.state == 'waiting' then call('ZADD', K.waiting, job.deadline or '+inf', job.id) end
  job.priorities = job.priorities or { [tostring(job.priority)] = 1 }
  count_priority(job, requester.priority, 1)
  jobs.save(job)
end

-- One request stops waiting. The job goes on for any others, and is cancelled with the last.
function requests.leave(job, waiter, failure)
  local requester = waiters.requester(waiter)
  waiters.remove(job.id, waiter)
  if failure ~= failures.CLIENT_LEFT then
    messages.send(waiter.web, waiter.request, CONST.FAILURE, cjson.encode(failure))
  end
  if waiter.request == job.request then
    requester.failure = failure
    job.starter = requester -- its ledger entry waits for the job's usage
  else
    ledger.record(waiter.request, requester, job, failure, ledger.NO_USAGE)
  end
  if job.priorities then count_priority(job, requester.priority, -1) end
  jobs.save(job)
  if waiters.count(job.id) == 0 then states.abort(job, failures.CLIENT_LEFT) end
end

-- The same, for a request that is known by its web process. Returns its job, if it was still waiting on one.
function requests.leave_from(web, request, failure)
  local id = call('HGET', K.web .. web, request)
  local job = id and jobs.load(id)
  local waiter = job and waiters.find(id, request)
  if id and not job then payloads.discard(id, web, request) end
  if not waiter then
    call('HDEL', K.web .. web, request)
    return nil
  end
  requests.leave(job, waiter, failure)
  return job
end

function requests.fail_all(job, failure)
  local root = parts.root_of(job)
  for _, waiter in ipairs(waiters.all(root.id)) do requests.leave(root, waiter, failure) end
  if jobs.is_queued(job) then states.abort(root, failure) end -- it had no waiters, after a key was lost
end

return requests
