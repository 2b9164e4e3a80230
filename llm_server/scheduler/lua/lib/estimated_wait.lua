-- How many jobs will start before a waiting one under fair order, and how long that will take.
local now = require('store.clock').now
local account_load = require('scheduler.account_load')
local backends = require('scheduler.backends')
local fairness = require('scheduler.fairness')
local job_stats = require('scheduler.job_stats')
local preemption = require('scheduler.preemption')
local queues = require('scheduler.queues')
local shares = require('scheduler.shares')
local swapping = require('scheduler.swapping')
local call = redis.call
local estimated_wait = {}
local PAUSE_MS = 300 -- until a worker has heard that it should pause a job, and has done so
local SAMPLE = 16 -- children of a share that are looked at in a queue; the rest are taken to be like them

local function typical_of(share, pool)
  local account = share.kind == 'user' and share.parent or share
  return job_stats.typical(account.member, pool) -- for a team, that is the pool's
end

-- Adds to `ahead` the jobs of the children of `parent` that start before their counters pass `bound`, if there is one.
-- A share's count is of all the queues of its level, so `seen` has those that are not to be counted again.
local function add_children(ahead, queue, parent, bound, seen)
  local key = queues.key_of(queue.name, parent)
  local sample = call('ZRANGEBYSCORE', key, '-inf', bound or '+inf', 'LIMIT', 0, SAMPLE)
  local scale = #sample < SAMPLE and 1 or call('ZCOUNT', key, '-inf', bound or '+inf') / SAMPLE
  for _, member in ipairs(sample) do
    local share = shares.child(parent, member)
    if not seen[share] then
      local typical, count = typical_of(share, queue.pool), share.queued
      local cost = math.max(typical.cost, 1)
      if bound then count = math.min(count, math.floor((bound - share.counter) * share.weight / cost) + 1) end
      seen[share], count = true, count * scale
      ahead.jobs, ahead.ms, ahead.cost = ahead.jobs + count, ahead.ms + count * typical.ms, ahead.cost + count * cost
    end
  end
end

-- How many jobs start before this one, which has `own` of its user's before it, and their milliseconds.
-- From its user up, all that goes first inside a share raises that share's counter, and so lets its siblings in.
local function work_ahead(job, own, typical)
  local ahead, seen = { jobs = own, ms = own * typical.ms, cost = own * math.max(typical.cost, 1) }, {}
  local its_shares, open = shares.of(job), queues.in_pool(job.pool)
  for i = #its_shares, 1, -1 do
    local share = its_shares[i]
    local counter = share.queued > 0 and share.counter or fairness.starting_counter(job, share.parent)
    local bound = counter + ahead.cost / share.weight
    seen[share] = true
    for _, queue in ipairs(open) do
      if queue.priority == job.priority then add_children(ahead, queue, share.parent, bound, seen) end
    end
  end
  for _, queue in ipairs(open) do
    if queue.priority > job.priority then add_children(ahead, queue, shares.top(queue), nil, seen) end
  end
  return math.floor(ahead.jobs), ahead.ms
end

-- The jobs of the same user and level that arrived before this one.
local function own_ahead(job)
  local its_shares, count = shares.of(job), 0
  for _, queue in ipairs(job.arrival and queues.in_pool(job.pool) or {}) do
    if queue.priority == job.priority then
      count = count + call('ZCOUNT', queues.key_of(queue.name, its_shares[#its_shares]), '-inf', '(' .. job.arrival)
    end
  end
  return count
end

-- The jobs ahead take the slots in turn, as the running jobs end. A job that has overrun its expected end is taken to
-- need as long again, and the jobs ahead to be longer by as much.
local function wait_for_slot(pool, ahead, job_ms)
  local running = call('ZCARD', K.expected_ends .. pool)
  if running == 0 then return 0 end
  local turn = ahead % running
  local ends = call('ZRANGE', K.expected_ends .. pool, turn, turn, 'WITHSCORES')[2]
  local overrun = math.max(0, now - ends)
  local first_turn = math.max(ends - now, overrun, job_ms * (turn + 1) / (4 * running))
  return first_turn + math.floor(ahead / running) * (job_ms + overrun)
end

-- The wait for a cold model, and then for the jobs that it has before this one.
local function with_load(job, typical)
  local cold, name = backends.cold_for(job), queues.name_of(job)
  local slots = tonumber(call('HGET', K.backend .. cold[1], 'slots')) or 1
  local ahead = job.arrival and call('ZRANK', queues.account_key(name, job.account), job.id) or 0
  for _, other in ipairs(queues.heads({ name = name, pool = job.pool, priority = job.priority }, SAMPLE)) do
    if other.account ~= job.account and (not job.arrival or fairness.goes_before(other, job)) then ahead = ahead + 1 end
  end
  local wait = swapping.expected_wait(job, cold) + math.floor(ahead / slots) * typical.ms
  return { ahead = ahead, wait_ms = math.ceil(wait) }
end

-- Returns {ahead, wait_ms}, and that wait before the learnt correction, unless it is only a guess.
function estimated_wait.of_job(job)
  local typical = job_stats.typical(job.account, job.pool)
  if backends.awaits_load(job) then return with_load(job, typical) end
  local own = own_ahead(job)
  if own == 0 and account_load.may_run(job.account) and preemption.would_yield_to(job) then
    return { ahead = 0, wait_ms = PAUSE_MS }
  end
  local ahead, work = work_ahead(job, own, typical)
  local wait = wait_for_slot(job.pool, ahead, ahead > 0 and work / ahead or typical.ms)
  local running, max_running = account_load.running(job.account)
  if max_running > 0 and running + own >= max_running then
    wait = math.max(wait, (running + own - max_running + 0.5) * typical.ms / max_running)
  end
  local place = { ahead = ahead, wait_ms = math.ceil(wait * job_stats.wait_correction(job.account, job.pool)) }
  return place, not typical.guessed and wait > 0 and wait or nil
end

local function of_newcomer(route, pool, without_loads)
  local job = { id = '', account = '', route = route, pool = pool, priority = 0, unfit = '', weight = 1 }
  for _, backend in ipairs(backends.usable_for(job)) do
    if call('EXISTS', K.free .. backend) == 1 then return 0 end
  end
  if without_loads and backends.awaits_load(job) then return 0 end
  return estimated_wait.of_job(job).wait_ms
end

-- By model, how many milliseconds a request would wait now if its account had no other. `routes` are as in routes.py.
-- `without_loads` counts cold models as 0.
function estimated_wait.of_newcomers(routes, without_loads)
  local by_model, by_route = {}, {}
  for model, route in pairs(routes) do
    local name = table.concat(route.backends, ',')
    by_route[name] = by_route[name] or of_newcomer(name, route.pool, without_loads)
    by_model[model] = by_route[name]
  end
  return by_model
end

return estimated_wait
