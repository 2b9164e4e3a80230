-- Policy: fair order by virtual token counters (Sheng et al., OSDI 2024).
-- A share's counter grows by the cost of its jobs, divided by its weight. Among siblings, the lowest goes next.
-- A job is charged an estimate when it gets a slot, so that one share does not take all the slots that free at once.
-- That advance may be given back, so a share that arrives is placed by settled counters, which leave it out.
local queues = require('scheduler.queues')
local shares = require('scheduler.shares')
local call = redis.call
local fairness = {}

-- What work costs, in tokens. Writing a token takes an engine about twice as long as reading one.
function fairness.cost(tokens_read, tokens_written) return tokens_read + 2 * tokens_written end

function fairness.settled(share) return share.counter - share.advance end

-- Whether fair order puts one waiting job before another of the same level. `counter_of` may be `fairness.settled`.
function fairness.goes_before(job, other, counter_of)
  local mine, theirs = shares.rivals(shares.of(job), shares.of(other))
  if not mine then return tonumber(job.arrival) < tonumber(other.arrival) end
  local a, b = mine.counter, theirs.counter
  if counter_of then a, b = counter_of(mine), counter_of(theirs) end
  return a < b or (a == b and mine.member < theirs.member)
end

-- A share's floor is the settled counter of the child that was served last.
function fairness.raise_floors(job)
  for _, share in ipairs(shares.of(job)) do
    local counter = fairness.settled(share)
    if counter > share.parent.floor then shares.set(share.parent, 'floor', counter) end
  end
end

-- The counter that a new child of `parent` starts with: no lower than the floor, or than the next of those who wait.
-- `job` is any of that level.
function fairness.starting_counter(job, parent)
  local lowest
  for _, queue in ipairs(parent.queued ~= 0 and queues.in_pool(job.pool) or {}) do
    local member = queue.priority == job.priority and call('ZRANGE', queues.key_of(queue.name, parent), 0, 0)[1]
    if member then lowest = math.min(lowest or math.huge, fairness.settled(shares.child(parent, member))) end
  end
  return math.max(parent.floor, lowest or 0)
end

-- Lifts the counters of a job's shares as it arrives, if they have had nothing waiting: being idle earns no credit.
function fairness.on_arrival(job)
  for _, share in ipairs(shares.of(job)) do
    local start = share.queued == 0 and fairness.starting_counter(job, share.parent)
    if start and fairness.settled(share) <= start then
      -- Slightly above the newcomer before, so that newcomers are served in order of arrival.
      shares.set(share.parent, 'floor', start + 0.001)
      shares.set(share, 'counter', start + 0.001 + share.advance)
    end
  end
end

-- `slots` is by how many the job's shares hold more now.
local function charge(job, cost, advance, slots)
  for _, share in ipairs(shares.of(job)) do
    share.advance = share.advance + advance / share.weight
    share.counter = share.counter + (cost + advance) / share.weight
    share.running = math.max(0, share.running + slots)
    -- With nothing running nothing is advanced. What is left comes from rounding, or from a change of weight.
    if share.running == 0 then share.counter, share.advance = fairness.settled(share), 0 end
    shares.save_counts(share)
    queues.reorder(job, share)
  end
end

function fairness.charge_in_advance(job) charge(job, 0, job.charged, 1) end

-- A job has taken engine time from others outside its own slot, as by having its model loaded.
function fairness.charge_overhead(job, cost) charge(job, cost, 0, 0) end

-- A long job has come to `cost` so far. What is new of that takes the place of as much of its advance.
function fairness.charge_progress(job, cost)
  local more = math.max(0, cost - (job.paid or 0))
  local released = math.min(more, job.charged)
  job.paid, job.charged = (job.paid or 0) + more, job.charged - released
  charge(job, more, -released, 0)
  -- Whoever comes later is owed nothing for the time in which nobody else wanted the slots.
  local nobody_waits = #queues.in_pool(job.pool) == 0
  for _, share in ipairs(shares.of(job)) do
    local counter = fairness.settled(share)
    if (nobody_waits or share.parent.queued == 0) and counter > share.parent.floor then
      shares.set(share.parent, 'floor', counter)
    end
  end
end

-- Replaces a job's advance by its real cost so far. A turn on a slot is never quite free, or an account whose jobs
-- end before they have done anything would keep its place ahead of all who arrived after it.
function fairness.settle(job, cost)
  local paid = job.paid or 0
  job.paid = math.max(1, cost)
  charge(job, job.paid - paid, -job.charged, -1)
end

return fairness
