#!lua
-- Answers a request from the response cache, joins it to an identical one in flight, or makes a job of it.
-- Arguments: admission (an Admission), web (the process that wants the events), streams,
--            data (RQ's, a blob; none if it is large, for which see lib/payloads.lua).
-- Result: an Admitted. Both are in admission.py.
local clock = require('store.clock')
local event_log = require('store.event_log')
local script = require('store.script')
local limits = require('accounts.limits')
local replies = require('cache.replies')
local account_load = require('scheduler.account_load')
local backends = require('scheduler.backends')
local dispatch = require('scheduler.dispatch')
local estimated_wait = require('scheduler.estimated_wait')
local failures = require('scheduler.failures')
local fairness = require('scheduler.fairness')
local job_stats = require('scheduler.job_stats')
local jobs = require('scheduler.jobs')
local messages = require('scheduler.messages')
local payloads = require('scheduler.payloads')
local placement = require('scheduler.placement')
local policy = require('scheduler.policy')
local preemption = require('scheduler.preemption')
local queues = require('scheduler.queues')
local requests = require('scheduler.requests')
local states = require('scheduler.states')
local waiters = require('scheduler.waiters')
local call, now = redis.call, clock.now

local MOST_WAITERS = 1000 -- on one job; the next makes a job of its own, so that no step has unbounded work
local args = script.args()
local admission = args.admission
local job = admission.job
local requester = {
  account = job.account, key = job.key, created = now, priority = job.priority,
  cache = admission.read_cache and 'miss' or 'bypass', max_wait = not job.batch and admission.max_wait or nil,
  asked_model = admission.asked_model, prepared_ms = admission.prepared_ms, ignored_fields = admission.ignored_fields,
}
local uploaded = job.payload_pieces and payloads.end_upload(job.id, args.web, job.request)
local used = limits.load(job.account)

local function from_cache()
  local events, log = replies.replay(job, requester)
  return events and { cache = 'hit', log = log, backlog = { script.attach(events) } }
end

local function from_job_in_flight()
  local id = job.share and call('GET', K.in_flight .. job.entry)
  local shared = id and waiters.count(id) < MOST_WAITERS and jobs.load(id)
  if not shared or (args.streams and shared.whole_only) then return nil end
  requester.cache = 'shared'
  requests.join(shared, job.request, args.web, args.streams, requester)
  local result = shared.state == 'waiting' and estimated_wait.of_job(shared) or {}
  result.cache, result.job, result.backlog = 'shared', id, {}
  if args.streams then
    for i, events in ipairs(call('LRANGE', K.job_events .. id, 0, -1)) do result.backlog[i] = script.attach(events) end
    result.log = shared.log
    if result.log or result.backlog[1] then call('HSET', K.job .. id, 'sent', 1) end
  end
  return result
end

-- Whether a worker is about to check one of the job's backends, as after a reload. sweep.lua bounds the wait.
local function backend_expected()
  return call('ZCOUNT', K.workers, now, '+inf') > 0 and #backends.fit_for(job, 'unchecked') > 0
end

-- Returns the name of the limit that leaves the job no room to wait, if one does.
local function make_room(retry_ms)
  local waiting = tonumber(call('HGET', K.account_load .. job.account, 'waiting')) or 0
  if admission.max_waiting > 0 and waiting >= admission.max_waiting then return 'max_waiting' end
  if (tonumber(call('HGET', K.pool .. job.pool, 'waiting')) or 0) < admission.max_queue then return nil end
  local victim = policy.job_to_evict(job)
  if not victim then return 'max_queue' end
  -- A large payload may yet fail to arrive, so nobody is evicted for it until it has.
  if args.data or uploaded then requests.fail_all(victim, failures.evicted(retry_ms)) end
end

-- Leases the new job one of the `free` slots, or queues it. Returns its place.
local function schedule(free)
  if #free > 0 and #queues.in_pool(nil) == 0 and not placement.better_elsewhere(job, free) then
    fairness.on_arrival(job)
    fairness.raise_floors(job)
    states.lease(job, placement.best_slot(job, free))
    dispatch.spread(job)
    return {}
  end
  states.enqueue(job)
  if #free > 0 then dispatch.pool(job.pool) end
  if job.state ~= 'waiting' then return {} end
  local place
  place, job.forecast = estimated_wait.of_job(job)
  jobs.save(job)
  return place
end

local function from_new_job()
  job.route = backends.route_of(job.model)
  local usable = backends.usable_for(job)
  if #usable == 0 and not backends.cold_for(job)[1] and not backend_expected() then return { refused = 'backend' } end
  local limit, retry_ms = limits.check_tokens(used, job, admission.needed_tokens)
  if limit then return { refused = limit, retry_ms = retry_ms } end

  if not payloads.fits(job, admission.max_queued_bytes) then
    return { refused = 'max_queued_bytes', retry_ms = math.ceil(job_stats.typical(job.account, job.pool).ms) }
  end

  local may_run = account_load.may_run(job.account, job.max_running)
  local free = may_run and placement.candidate_slots(usable, job.prompt) or {}
  if preemption.must_leave_last_slot(job, free) then free = {} end
  if #free == 0 and not job.batch then
    retry_ms = math.ceil(job_stats.typical(job.account, job.pool).ms)
    limit = make_room(retry_ms)
    if limit then return { refused = limit, retry_ms = retry_ms } end
  end

  if not args.data and not uploaded then
    payloads.begin_upload(job, args.web)
    return { wants_payload = true }
  end

  payloads.add(job)
  limits.reserve(used, job)
  account_load.add_job(job)
  job.created, job.arrival = now, clock.microseconds
  job.deadline = requester.max_wait and now + requester.max_wait
  call('HSET', K.job .. job.id, 'data', args.data and script.blob(args.data) or '', 'shared', job.share and 1 or 0)
  if job.share then call('SET', K.in_flight .. job.entry, job.id) end
  waiters.add(job.id, job.request, args.web, args.streams, requester)
  local result = schedule(free)
  result.cache, result.job = requester.cache, job.id
  return result
end

-- The key was good when the request began, but a body can take long to arrive.
local revoked = job.key ~= '' and call('HEXISTS', K.key_ids, job.key) == 0
local result = revoked and { refused = 'revoked' }
  or admission.read_cache and (from_cache() or from_job_in_flight())
  or from_new_job()
if uploaded and result.job ~= job.id then payloads.discard(job.id, args.web, job.request) end
if result.log then event_log.add_reader(result.log.name, args.web, job.request) end
result.token_debt = math.ceil(limits.debt(used, 'tokens', job.per_minute))
messages.flush()
return script.result(result)
