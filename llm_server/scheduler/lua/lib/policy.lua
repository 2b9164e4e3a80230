-- Policy: which job runs next. Nothing here changes anything.
-- The lowest counters in the highest priority go next or, within a slack of those counters, a job whose prefix
-- a free slot holds (Cao et al. 2025). The cost of choosing does not grow with the queue.
local account_load = require('scheduler.account_load')
local backends = require('scheduler.backends')
local fairness = require('scheduler.fairness')
local jobs = require('scheduler.jobs')
local placement = require('scheduler.placement')
local preemption = require('scheduler.preemption')
local queues = require('scheduler.queues')
local shares = require('scheduler.shares')
local call = redis.call
local policy = {}

local USERS, JOBS = 8, 4 -- how far to look for a better prefix: users, and jobs of each
local MOST_PASSES = 3 -- how often one job can be passed over for another's prefix
local MOST_WAITING = 8 -- jobs that may leave a slot free in one choice, to wait for the backend with their prefix
local MOST_BACKENDS = 4 -- for each of a model's backends up to so many, JOBS and MOST_PASSES count once more

local function any_holds_long_prompt(free)
  for _, slot in ipairs(free) do
    if slot.tokens >= placement.WORTH then return true end
  end
end

local function backend_count(job) return math.min(MOST_BACKENDS, select(2, string.gsub(job.route or '', '%w+', ''))) end

-- Adds the first jobs of a queue that may run. Few are skipped: nearly all of those accounts hold a slot.
local function add_contenders(contenders, queue, free, left_out)
  local function may_start(job)
    return not left_out[job] and account_load.may_run(job.account) and not preemption.must_leave_last_slot(job, free)
  end
  local warm = any_holds_long_prompt(free)
  for _, job in ipairs(queues.heads(queue, (warm or backend_count(queue) > 1) and USERS or 1, may_start)) do
    contenders[#contenders + 1] = { job = job, free = free, warm = warm }
  end
end

-- The jobs of the highest priority that could start now, in fair order.
local function contenders_in(pool, left_out)
  local contenders, priority = {}, nil
  for _, queue in ipairs(queues.in_pool(pool)) do
    if #contenders > 0 and queue.priority < priority then break end
    local free = placement.candidate_slots(backends.usable_for(queue))
    if #free > 0 then add_contenders(contenders, queue, free, left_out) end
    priority = queue.priority
  end
  table.sort(contenders, function(a, b) return fairness.goes_before(a.job, b.job) end)
  return contenders
end

local function is_within_slack(job, fair)
  local mine, theirs = shares.rivals(shares.of(job), shares.of(fair))
  return not mine or mine.counter <= theirs.counter + fair.slack
end

local function choice_of(job, free, passed_over)
  local slot, reused = placement.best_slot(job, free)
  return { job = job, slot = slot, reused = reused, passed_over = passed_over }
end

-- The first job within the slack that loses no prefix by starting on a free slot.
local function first_well_placed(contenders, fair)
  for _, contender in ipairs(contenders) do
    local near = is_within_slack(contender.job, fair)
    for _, id in ipairs(near and queues.first_of_user(contender.job, JOBS * backend_count(fair)) or {}) do
      local job = jobs.load(id)
      if not placement.better_elsewhere(job, contender.free) then return choice_of(job, contender.free, fair) end
    end
  end
end

-- The job within the slack of which a free slot holds the most, if that is well above the fair choice's.
local function warmest(contenders, choice)
  local fair, most, best, its_slots = choice.job, choice.reused, nil, nil
  for _, contender in ipairs(contenders) do
    if contender.warm and is_within_slack(contender.job, fair) then
      for _, id in ipairs(queues.first_of_user(contender.job, JOBS)) do
        local job = jobs.load(id)
        local _, reused = placement.warmest(job, contender.free)
        if reused >= most + placement.WORTH then most, best, its_slots = reused, job, contender.free end
      end
    end
  end
  return best and best ~= fair and choice_of(best, its_slots, fair) or choice
end

local function choose(contenders)
  local fair, free = contenders[1].job, contenders[1].free
  if fair.slack == 0 then return choice_of(fair, free) end
  local passed = fair.passed or 0
  if placement.better_elsewhere(fair, free) then
    local other = passed < MOST_PASSES * backend_count(fair) and first_well_placed(contenders, fair)
    return other or (not placement.should_wait(fair, free) and choice_of(fair, free))
  end
  return passed < MOST_PASSES and warmest(contenders, choice_of(fair, free)) or choice_of(fair, free)
end

-- Returns nil if no job of the pool can start, else:
--   job, slot      what to start, and where
--   reused         how many tokens of its prompt the slot holds
--   passed_over    the job that fair order alone would have started, if that is another
function policy.next_in(pool)
  local waiting = {} -- the jobs that wait for another backend
  for count = 0, MOST_WAITING do
    local contenders = contenders_in(pool, waiting)
    local first = contenders[1]
    if not first then return nil end
    local choice = count < MOST_WAITING and choose(contenders)
    if choice or count == MOST_WAITING then return choice or choice_of(first.job, first.free) end
    waiting[first.job] = true
  end
end

-- Who makes room for `job` in a full queue: the newest job of the account that has the most waiting for its
-- weight. Returns nil if that would be the job's own account.
function policy.job_to_evict(job)
  local heaviest = call('ZREVRANGE', K.depth .. job.pool, 0, 0, 'WITHSCORES')
  local depth = tonumber(call('HGET', K.account_load .. job.account, 'depth|' .. job.pool)) or 0
  if heaviest[1] == job.account or tonumber(heaviest[2]) <= (depth + 1) / job.weight then return nil end
  local victim
  for _, queue in ipairs(queues.in_pool(job.pool)) do
    local id = call('ZRANGE', queues.account_key(queue.name, heaviest[1]), -1, -1)[1]
    local newest = id and jobs.load(id)
    if newest and not newest.batch and not queue.paused then victim = newest end
  end
  return victim
end

return policy
