-- Policy: which running jobs give their slots up, and for whom. Nothing here changes anything.
-- A worker offers a job once pausing it would cost little beside the time that it has run (workers/pausing.py).
local now = require('store.clock').now
local account_load = require('scheduler.account_load')
local backends = require('scheduler.backends')
local fairness = require('scheduler.fairness')
local job_stats = require('scheduler.job_stats')
local jobs = require('scheduler.jobs')
local queues = require('scheduler.queues')
local shares = require('scheduler.shares')
local call = redis.call
local preemption = {}

local USERS = 16 -- of each queue, whose first jobs are considered
local LIGHT_TOKENS = 2048 -- a share without a slot is owed one while its counter is within this of a newcomer's
local ACTIVE_MS = 60000 -- how long after a short job its account counts as active
-- A pause inside a reply frees the slot at once and loses nothing. The others wait for a call's end, or repeat work.
local KIND_ORDER = { inside = 1, between = 2, restart = 3 }

-- The slots that a share holds for its weight, with `more`. `planned` has, by share, what a plan has added or taken.
local function held(share, planned, more) return (share.running + (planned[share] or 0) + more) / share.weight end

-- The running jobs that are on offer, in the order in which they yield.
local function victims_in(pool)
  local victims, shares_of = {}, {}
  for i, id in ipairs(call('SMEMBERS', K.pausable .. pool)) do
    victims[i] = jobs.load(id)
    shares_of[id] = shares.of(victims[i])
  end
  table.sort(victims, function(a, b)
    if a.priority ~= b.priority then return a.priority < b.priority end
    if a.offer.kind ~= b.offer.kind then return KIND_ORDER[a.offer.kind] < KIND_ORDER[b.offer.kind] end
    local mine, theirs = shares.rivals(shares_of[a.id], shares_of[b.id])
    if not mine then return a.started < b.started or (a.started == b.started and a.id < b.id) end
    local more = mine.running / mine.weight - theirs.running / theirs.weight
    if more ~= 0 then return more > 0 end
    return fairness.goes_before(b, a, fairness.settled)
  end)
  return victims
end

local function may_run(job) return account_load.may_run(job.account) end

-- The first job of each user that waits and may run. Those that have not begun go before paused ones.
local function claimants_in(pool)
  local claimants = {}
  for _, queue in ipairs(queues.in_pool(pool)) do
    for _, job in ipairs(queues.heads(queue, USERS, may_run)) do claimants[#claimants + 1] = job end
  end
  table.sort(claimants, function(a, b)
    if a.priority ~= b.priority then return a.priority > b.priority end
    if a.state ~= b.state then return a.state == 'waiting' end
    return fairness.goes_before(a, b, fairness.settled)
  end)
  return claimants
end

local function is_owed(job, running, planned)
  if job.priority ~= running.priority then return job.priority > running.priority end
  local mine, theirs = shares.rivals(shares.of(job), shares.of(running))
  if not mine or running.offer.kind == 'restart' then return false end
  -- Replies that have all begun take long turns, since nobody waits for a first token.
  if job.state == 'paused' and not running.offer.long_turn then return false end
  local behind = fairness.settled(mine) < fairness.settled(theirs)
  if held(mine, planned, 0) > 0 then return behind and held(mine, planned, 1) <= held(theirs, planned, 0) end
  return behind or (job.state ~= 'paused'
    and fairness.settled(mine) <= fairness.starting_counter(job, mine.parent) + LIGHT_TOKENS / mine.weight)
end

local function first_victim(job, victims, taken, planned)
  local usable = table.concat(backends.usable_for(job), ',')
  for _, victim in ipairs(victims) do
    if not taken[victim.id] and string.find(usable, victim.backend, 1, true) and is_owed(job, victim, planned) then
      return victim
    end
  end
end

-- Whether an account other than the job's has lately sent something short.
function preemption.others_are_active(job)
  local at, account = job_stats.last_short_job(job.pool)
  return at and now - at <= ACTIVE_MS and account ~= job.account
end

-- Whether the job is likely to be long and cannot be paused, while others are active.
local function would_block_others(job)
  return job.unpausable and preemption.others_are_active(job) and job_stats.runs_long(job)
end

-- By the id of each running job that should yield now, the waiting job that is to have its slot.
function preemption.plan(pool)
  local plan, planned = {}, {}
  local function count(job, step)
    for _, share in ipairs(shares.of(job)) do planned[share] = (planned[share] or 0) + step end
  end
  local victims = victims_in(pool)
  local victims_left = #victims
  for _, job in ipairs(victims[1] and claimants_in(pool) or {}) do
    local victim = first_victim(job, victims, plan, planned)
    -- The last job that can be paused stands for the last free slot, unless it has the model's only one.
    local is_last = victims_left == 1 and call('ZCARD', K.expected_ends .. pool) > 1
    if victim and not (is_last and would_block_others(job)) then
      plan[victim.id], victims_left = job, victims_left - 1
      count(victim, -1)
      count(job, 1)
    end
  end
  return plan
end

local on_offer = {} -- by pool, read once in a script that only estimates

-- Whether a running job would yield to this one, once this is the first of its user.
function preemption.would_yield_to(job)
  on_offer[job.pool] = on_offer[job.pool] or victims_in(job.pool)
  local victims = on_offer[job.pool]
  return victims[1] ~= nil and first_victim(job, victims, {}, {}) ~= nil
end

-- Whether the job must leave the last of the `free` slots alone: it would block others, and no running job can pause.
function preemption.must_leave_last_slot(job, free)
  if #free > 1 or not would_block_others(job) or call('EXISTS', K.pausable .. job.pool) == 1 then return false end
  for _, backend in ipairs(backends.usable_for(job)) do
    if call('EXISTS', K.busy .. backend) == 1 then return true end
  end
  return false -- it is the model's only slot
end

return preemption
