#!lua flags=allow-oom
-- Ends, pauses or moves jobs, and gives each slot to whoever is next.
-- Arguments: endings, each an Ending (leases.py).
local script = require('store.script')
local backends = require('scheduler.backends')
local dispatch = require('scheduler.dispatch')
local failures = require('scheduler.failures')
local fairness = require('scheduler.fairness')
local job_stats = require('scheduler.job_stats')
local jobs = require('scheduler.jobs')
local loading = require('scheduler.loading')
local messages = require('scheduler.messages')
local preemption = require('scheduler.preemption')
local prefix_index = require('scheduler.prefix_index')
local retries = require('scheduler.retries')
local slot_cache = require('scheduler.slot_cache')
local states = require('scheduler.states')

local function note_good_work(job, outcome)
  job_stats.record_silence(job.backend, outcome.longest_silence)
  backends.clear_strikes(job.backend)
end

local function succeed(job, outcome, unsent, unlogged)
  job_stats.record(job, fairness.cost(outcome.prompt - outcome.cached, outcome.completion), outcome.completion)
  if prefix_index.covers(job) and not job.used and not job.choices_end then prefix_index.learn(job, outcome) end
  note_good_work(job, outcome)
  states.finalize(job, nil, outcome, unsent, unlogged)
end

local function pause(job, outcome)
  note_good_work(job, outcome)
  if redis.call('HEXISTS', K.job .. job.id, 'cancelled') == 1 then
    return states.finalize(job, failures.CLIENT_LEFT, outcome)
  end
  local claimant = preemption.plan(job.pool)[job.id]
  job.failures = nil
  states.pause(job, outcome)
  if claimant then dispatch.hand_over(claimant) end
end

local function fail(job, outcome)
  if outcome.fault == 'down' then
    backends.set_up_until(job.backend, 0)
    redis.call('DEL', K.health_reports .. job.backend)
    slot_cache.clear(job.backend)
  elseif outcome.fault == 'backend' then
    backends.strike(job)
    job.failed_on = job.failed_on or {}
    if job.failed_on[#job.failed_on] ~= job.backend then table.insert(job.failed_on, job.backend) end
  end
  if outcome.failure.code == failures.MODEL_LOADED.code then loading.hold(job.backend) end
  if outcome.detail then backends.note_error(job.backend, outcome.detail) end
  local finish = outcome.fault and retries.recover or states.finalize
  finish(job, outcome.failure, outcome)
end

for _, ending in ipairs(script.args().endings) do
  local job, fencing_token = jobs.load(ending.job)
  if fencing_token == ending.fencing_token then
    local outcome = ending.outcome
    if outcome.failure then
      fail(job, outcome)
    elseif outcome.paused then
      pause(job, outcome)
    else
      succeed(job, outcome, script.blob(ending.unsent), script.blob(ending.unlogged))
    end
    dispatch.after(job)
  end
end
messages.flush()
