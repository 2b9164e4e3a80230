-- Policy: what becomes of a job whose backend or worker has failed it.
-- It goes on from its journal if it can, starts again if nobody has seen any of its reply, and otherwise fails.
local now = require('store.clock').now
local backends = require('scheduler.backends')
local journal = require('scheduler.journal')
local parts = require('scheduler.parts')
local states = require('scheduler.states')
local call = redis.call
local retries = {}

local ATTEMPTS = 3 -- few, since the job itself may be what kills engines or workers
local ATTEMPTS_ON_LIVE_BACKENDS = 8 -- each on another backend, which fails the job but stays up
local HEADWAY_TOKENS = 32 -- an attempt that got so much further than any before shows that the job is sound

local function may_restart(job)
  return call('HEXISTS', K.job .. job.id, 'sent') == 0 and not (job.logged and parts.is_split(job))
end

local function has_attempts_left(job, elsewhere)
  local attempts = (job.failures or 0) + (job.state == 'running' and 1 or 0)
  return attempts < (elsewhere and ATTEMPTS_ON_LIVE_BACKENDS or ATTEMPTS)
end

-- Whether a running job would get another attempt on another backend. `continues`: its worker says that it can go on.
function retries.could_move(job, continues) return has_attempts_left(job, true) and (continues or may_restart(job)) end

-- Ends the job with `failure`. Its account pays nothing.
local function give_up(job, failure, outcome)
  -- The request is the likely cause if several backends have failed it, or if it could run on only some of them.
  local failed_on, excluded = job.failed_on or {}, select(2, string.gsub(job.unfit, ',', ''))
  for _, id in ipairs((#failed_on > 1 or excluded > #failed_on) and failed_on or {}) do
    backends.excuse(id, job.account)
  end
  outcome.prompt, outcome.completion, outcome.cached = 0, 0, 0
  states.finalize(job, failure, outcome)
end

-- The backend cannot go on with the reply. That costs no attempt: the fault that led here has been counted.
local function pass_on(job, failure, outcome)
  local others = { route = job.route, unfit = job.unfit .. job.backend .. ',' }
  if not outcome.cannot_continue and #backends.usable_for(others) > 0 then
    job.unfit = others.unfit
    states.pause(job, outcome)
  elseif may_restart(job) then
    job.restarted = now
    states.requeue(job, outcome.slot_cache)
  else
    give_up(job, failure, outcome)
  end
end

-- `outcome` is the worker's or, if that is lost, only says what the slot holds.
function retries.recover(job, failure, outcome)
  local before = job.used or { prompt = 0, completion = 0, cached = 0 }
  for field, amount in pairs(before) do
    outcome[field] = math.max(outcome[field] or (job.reported or before)[field], amount)
  end
  if call('HEXISTS', K.job .. job.id, 'cancelled') == 1 then return states.finalize(job, failure, outcome) end
  if outcome.fault == 'unfit' then return pass_on(job, failure, outcome) end

  local unfit, continues = job.unfit, not outcome.cannot_continue and journal.exists(job)
  if continues and outcome.completion >= (job.furthest or 0) + HEADWAY_TOKENS then job.failures = nil end
  job.furthest = math.max(job.furthest or 0, outcome.completion)
  local blamed = outcome.fault == 'backend'
  if blamed then job.unfit = unfit .. job.backend .. ',' end
  local elsewhere = #backends.usable_for(job) > 0
  if continues and not elsewhere then
    job.unfit = unfit -- a reply that has begun tries the same engine again
  elseif outcome.fault and not elsewhere then
    return give_up(job, failure, outcome)
  end
  if not has_attempts_left(job, blamed and elsewhere) or not (continues or may_restart(job)) then
    return give_up(job, failure, outcome)
  end
  if job.state == 'running' then job.failures, job.restarted = (job.failures or 0) + 1, now end
  if continues then states.pause(job, outcome) else states.requeue(job, outcome.slot_cache) end
end

return retries
