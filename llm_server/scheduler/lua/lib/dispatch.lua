-- Hands free slots to the jobs that the policy chooses. Every step that frees a slot or adds a job ends with this,
-- so a slot is only ever free while no waiting job may take it.
local account_load = require('scheduler.account_load')
local backends = require('scheduler.backends')
local fairness = require('scheduler.fairness')
local job_stats = require('scheduler.job_stats')
local jobs = require('scheduler.jobs')
local parts = require('scheduler.parts')
local placement = require('scheduler.placement')
local policy = require('scheduler.policy')
local preemption = require('scheduler.preemption')
local queues = require('scheduler.queues')
local states = require('scheduler.states')
local dispatch = {}

local function lease_waiting(job, slot, reused)
  if job.forecast then job_stats.record_wait(job) end
  job.forecast = nil
  states.lease(job, slot, reused)
end

-- The idle slots that a job could spread `choices` over, besides the one that it has.
function dispatch.idle_slots_for(job, choices)
  local most = job.choices_step and choices and math.floor(choices / job.choices_step) - 1 or 0
  if most < 1 then return {} end
  local running, max_running = account_load.running(job.account)
  if max_running > 0 then most = math.min(most, max_running - running) end
  local free = placement.candidate_slots(backends.fit_for(job, 'ready'))
  if job.unpausable and preemption.others_are_active(job) then most = math.min(most, #free - 1) end
  while #free > math.max(most, 0) do table.remove(free) end
  return free
end

-- Divides the choices of a job that has just been leased between its slot and those that nobody else wants.
function dispatch.spread(job)
  local idle = dispatch.idle_slots_for(job, job.choices_left)
  for i, slot in ipairs(idle) do
    local steps = math.floor(job.choices_left / job.choices_step / (#idle - i + 2))
    states.lease(parts.split_off(job, steps * job.choices_step), slot, 0)
  end
end

function dispatch.pool(pool)
  local leased = {}
  for choice in policy.next_in, pool do
    local job, passed_over = choice.job, choice.passed_over
    if passed_over then
      passed_over.passed = (passed_over.passed or 0) + 1
      jobs.save(passed_over)
    end
    fairness.raise_floors(passed_over or job)
    lease_waiting(job, choice.slot, choice.reused)
    leased[#leased + 1] = job
  end
  for _, job in ipairs(leased) do dispatch.spread(job) end
end

function dispatch.all(except)
  local done = { [except or ''] = true }
  for _, queue in ipairs(queues.in_pool(nil)) do
    if not done[queue.pool] then dispatch.pool(queue.pool) end
    done[queue.pool] = true
  end
end

-- `job` has given up its slot. If its account has a max_running, its jobs in other pools get the first turn.
function dispatch.after(job)
  if job.max_running > 0 then dispatch.all(job.pool) end
  dispatch.pool(job.pool)
end

-- Gives the slot that a job has just yielded to the job that it was yielded for.
function dispatch.hand_over(claimant)
  local free = placement.candidate_slots(backends.usable_for(claimant))
  if free[1] then lease_waiting(claimant, placement.best_slot(claimant, free)) end
end

return dispatch
