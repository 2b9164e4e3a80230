-- A job's changes of state, one function each. Nothing else sets `job.state`.
--
--   new --enqueue--> waiting --lease--> leased --start--> running --finalize--> finished
--                       ^                 ^                 |  |
--                       |                 +----- paused <---+  |  pause: it keeps its progress
--                       +--------------------------------------+  requeue: it starts again
--
-- A new job that finds a free slot is leased at once. `pause` and `requeue` also take a leased job, `finalize` any.
local now = require('store.clock').now
local event_log = require('store.event_log')
local account_load = require('scheduler.account_load')
local backends = require('scheduler.backends')
local delivery = require('scheduler.delivery')
local fairness = require('scheduler.fairness')
local job_stats = require('scheduler.job_stats')
local jobs = require('scheduler.jobs')
local journal = require('scheduler.journal')
local parts = require('scheduler.parts')
local prefill = require('scheduler.prefill')
local prefix_index = require('scheduler.prefix_index')
local queues = require('scheduler.queues')
local slot_cache = require('scheduler.slot_cache')
local slots = require('scheduler.slots')
local call = redis.call
local states = {}

local function put_in_queue(job, state)
  local route = backends.route_of(job.model)
  if route ~= '' then job.route = route end -- a model that has left the settings keeps its backends
  job.state = state
  fairness.on_arrival(job)
  queues.add(job)
  jobs.save(job)
end

function states.enqueue(job) put_in_queue(job, 'waiting') end

-- Moves a waiting or paused job to the queue of its model's present route, and of `priority`.
function states.move(job, priority)
  queues.remove(job)
  job.priority = priority
  put_in_queue(job, job.state)
end

local function take_from_queue(job)
  queues.remove(job)
  if job.state == 'paused' then job.paused_ms = (job.paused_ms or 0) + now - job.paused_at end
end

-- Gives the job a slot that holds `reused` tokens of its prompt, and puts it on the backend's RQ queue.
-- Its account is charged an estimate now, which is corrected as the job goes on and when it gives the slot back.
function states.lease(job, slot, reused)
  if jobs.is_queued(job) then take_from_queue(job) end
  local typical = job_stats.typical(job.account, job.pool)
  local unread = job.state == 'paused' and 1 or math.max(1, job.prompt - reused)
  job.state, job.backend, job.slot, job.started = 'leased', slot.backend, slot.number, now
  local output = math.min(job.output, typical.output)
  if prefix_index.covers(job) then prefix_index.add(job, backends.fit_for(job, 'ready'), output) end
  job.charged = fairness.cost(unread, output)
  fairness.charge_in_advance(job)
  account_load.count_running(job, 1)
  slots.acquire(job)
  slot_cache.on_acquire(job)
  call('ZADD', K.expected_ends .. job.pool, now + typical.ms, job.id)
  call('RPUSH', K.rq_queue .. job.backend, job.id)
  call('RPUSH', K.wakeups .. job.backend, 1)
  jobs.save(job, 'slot', job.slot)
end

-- A worker has taken the job off the RQ queue. From now on, only steps that give its fencing token count.
-- Returns how many pieces its journal has, or nil if that has been lost.
function states.start(job, fencing_token)
  job.state = 'running'
  slots.renew_lease(job.id)
  local pieces = journal.hand_to(job, fencing_token)
  jobs.save(job, 'holder', fencing_token)
  return pieces
end

-- Undoes all that `lease` did. `outcome` has the job's usage from its beginning, and what it left in its slot.
local function give_slot_back(job, outcome)
  fairness.settle(job, fairness.cost(outcome.prompt - outcome.cached, outcome.completion))
  account_load.count_running(job, -1)
  slot_cache.on_release(job, slots.release(job) and outcome.slot_cache or nil)
  call('ZREM', K.expected_ends .. job.pool, job.id)
  if job.backlog then prefill.remove(job.id, job.backend) end
  if job.state == 'leased' then
    call('LREM', K.rq_queue .. job.backend, 1, job.id)
    call('LPOP', K.wakeups .. job.backend)
  end
  if job.offer then call('SREM', K.pausable .. job.pool, job.id) end
  job.offer, job.reported, job.ran_ms = nil, nil, (job.ran_ms or 0) + now - job.started
  if outcome.resume_ms then job.resume_ms = (job.resume_ms or 0) + outcome.resume_ms end
  -- Requests may have joined or left while its advance was held at the old priority.
  job.priority = jobs.highest_priority(parts.root_of(job)) or job.priority
end

-- The job gives its slot up, and will go on from its journal. It keeps its place by time of arrival.
function states.pause(job, outcome)
  give_slot_back(job, outcome)
  call('HDEL', K.job .. job.id, 'holder')
  journal.hand_to(job, job.id)
  job.used = { prompt = outcome.prompt, completion = outcome.completion, cached = outcome.cached }
  job.began, job.first = job.began or job.started, job.first or outcome.first
  job.choices_left = outcome.choices_left
  if outcome.paused_prefix then job.paused_prefix = outcome.paused_prefix end
  job.pauses, job.paused_at = (job.pauses or 0) + 1, now
  put_in_queue(job, 'paused')
end

-- The job will start again from its beginning, at no further charge. It keeps its place by time of arrival.
function states.requeue(job, cache)
  local nothing = { prompt = 0, completion = 0, cached = 0, slot_cache = cache }
  job.paid, job.used, job.paused_prefix = nil, nil, nil
  journal.delete(job)
  if parts.is_split(job) then return states.pause(job, nothing) end -- its other parts have begun the reply
  give_slot_back(job, nothing)
  call('HDEL', K.job .. job.id, 'holder')
  call('DEL', K.job_events .. job.id)
  if job.log then event_log.release(job.id) end
  job.log, job.log_bytes, job.logged, job.began, job.first, job.ran_ms = nil, nil, nil, nil, nil, nil
  job.choices_left, job.paid = job.choices_end, nil
  states.enqueue(job)
end

-- Every job ends here, so that no count can leak. `outcome` is an Outcome (leases.py).
-- Without a `failure`, streams get the `unsent` events. Other waiters get the job's log and the `unlogged` events.
-- A job that has been split is 'gathering' until its last part has ended.
function states.finalize(job, failure, outcome, unsent, unlogged)
  if jobs.is_queued(job) then take_from_queue(job) else give_slot_back(job, outcome) end
  journal.delete(job)
  if not parts.is_split(job) then
    delivery.conclude(job, failure, outcome, unsent, unlogged)
    job.state = 'finished'
    return
  end
  local root = parts.collect(job, failure, outcome)
  job.state = job == root and 'gathering' or 'finished'
  if job == root then call('HDEL', K.job .. job.id, 'holder') else jobs.delete(job) end
  if root.parts[1] then
    jobs.save(root)
    if failure then states.abort(root, failure) end
  else
    local done = parts.done_event(root)
    delivery.conclude(root, root.failure, root.total, done, done)
    root.state = 'finished'
  end
end

-- Ends a job early, with all its parts. One that is running keeps its slot until its worker has stopped the engine.
function states.abort(root, failure)
  jobs.stop_sharing(root)
  for _, job in ipairs(parts.unfinished(root)) do
    if job.state == 'running' then
      jobs.save(job, 'cancelled', 1)
    elseif job.state ~= 'finished' and job.state ~= 'gathering' then
      states.finalize(job, failure, job.used or { prompt = 0, completion = 0, cached = 0 })
    end
  end
end

return states
