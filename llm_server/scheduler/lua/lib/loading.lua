-- A resident's changes of phase, one function each, with what they mean for jobs. residents.lua draws them.
local now = require('store.clock').now
local account_load = require('scheduler.account_load')
local backends = require('scheduler.backends')
local claims = require('scheduler.claims')
local dispatch = require('scheduler.dispatch')
local failures = require('scheduler.failures')
local fairness = require('scheduler.fairness')
local jobs = require('scheduler.jobs')
local residents = require('scheduler.residents')
local retries = require('scheduler.retries')
local slot_cache = require('scheduler.slot_cache')
local swapping = require('scheduler.swapping')
local call = redis.call
local loading = {}

local FIRST_RETRY_MS, LONGEST_RETRY_MS = 5000, 120000 -- from a failure until the next try
local STEADY_MS = 30000 -- an engine that dies sooner after its load has failed, if it did so the time before too
local HOLD_MS = 1500 -- for a web process to prepare a request, or to ask the tokenizer
local CHARGE_MS = 500 -- between two charges for idle slots

-- It gets no more jobs. Nothing that arrives can undo that: only the claim's going away can.
function loading.close(resident, successor)
  resident.closed_for = successor and successor.id
  residents.set_phase(resident, resident.phase == 'loading' and 'stopping' or 'closing')
end

function loading.reopen(resident)
  resident.closed_for, resident.requested = nil, nil
  residents.set_phase(resident, 'loaded')
  dispatch.all()
end

-- Notes who has had the turn of a busy model, so that the next goes to others.
local function end_turn(resident)
  local parties = { resident.loaded_for }
  for _, job in ipairs(claims.running_on(resident)) do parties[#parties + 1] = claims.party_of(job) end
  resident.turn_of, resident.turn_ended_at = table.concat(parties, ' '), now
end

-- `job` causes the load, if any does. It pays now, so that leaving before the load is over saves its account nothing.
-- `plan` is as swapping.plan gives it.
function loading.reserve(resident, job, plan)
  if job then fairness.charge_overhead(job, claims.load_cost(resident, job)) end
  resident.caused_by, resident.priority = job and job.id, job and job.priority
  resident.loaded_for = job and claims.party_of(job)
  resident.preload, resident.wanted_at = nil, nil
  residents.set_phase(resident, 'reserved')
  for _, victim in ipairs(plan.victims) do
    if plan.is_busy[victim] then end_turn(victim) end
    loading.close(victim, resident)
  end
end

-- A model keeps its room while another waits for it. Its running jobs pay for the slots that they leave idle, or a
-- trickle of requests could hold a device for long at little cost.
function loading.charge_idle_slots(resident)
  local since = resident.charged_at or 0
  if now - since < CHARGE_MS then return end
  resident.charged_at = now
  residents.save(resident)
  local running = now - since <= 2 * CHARGE_MS and claims.running_on(resident) or {} -- else the wait has just begun
  local idle_ms = call('ZCARD', K.free .. resident.id) * (now - since)
  for _, job in ipairs(running) do fairness.charge_overhead(job, claims.slot_cost(job, idle_ms / #running)) end
end

function loading.begin(resident)
  resident.load = resident.load + 1
  residents.set_phase(resident, 'loading')
end

-- A worker has found its engine up.
function loading.complete(resident)
  local took = math.max(now - resident.since, 1)
  if not resident.adopted then resident.load_ms = resident.load_ms and (resident.load_ms + took) / 2 or took end
  if resident.caused_by then
    local device = residents.device(resident.device)
    device.rested_at = swapping.rested_at_after(device, took)
    residents.save_device(resident.device)
  end
  resident.loaded_at, resident.loading_ms, resident.adopted, resident.error = now, resident.loading_ms + took, nil, nil
  resident.retry_at, resident.requested = nil, nil
  residents.set_phase(resident, 'loaded')
  local job = resident.caused_by and jobs.load(resident.caused_by)
  if job and jobs.is_queued(job) and account_load.may_run(job.account) then dispatch.hand_over(job) end
end

-- Keeps a loaded model for a moment, although it has no job.
function loading.hold(id)
  local resident = residents.find(id)
  if not resident then return end
  resident.held_until = now + HOLD_MS
  residents.save(resident)
end

-- No worker will take the jobs that have its slots but have not started, so they go back to waiting.
function loading.take_back_leases(id)
  for _, leased in ipairs(call('LRANGE', K.rq_queue .. id, 0, -1)) do
    local job = jobs.load(leased) -- it may have ended with another part of the same job
    if job and job.state == 'leased' then retries.recover(job, failures.NO_BACKEND, {}) end
  end
end

-- It holds no memory any more. `phase` is unloaded, failed or absent.
function loading.release(resident, phase)
  if residents.holds_memory(resident) then resident.left_at = now end
  resident.closed_for, resident.caused_by, resident.adopted = nil, nil, nil
  residents.set_phase(resident, phase)
  call('DEL', K.health_reports .. resident.id)
  slot_cache.clear(resident.id)
  loading.take_back_leases(resident.id)
end

-- Its engine has ended. `cause` says how, and `public_cause` says so to clients.
function loading.note_end(resident, cause, public_cause)
  if resident.phase == 'stopping' then
    resident.failures = resident.error and (resident.failures or 0) + 1 -- a try that was given up counts
    return loading.release(resident, 'unloaded')
  end
  local crashed = resident.phase ~= 'loading'
  if not crashed then resident.requested = nil end
  if crashed and now - resident.loaded_at >= STEADY_MS then resident.failures = nil end
  resident.failures, resident.error = (resident.failures or 0) + 1, public_cause
  resident.preload = resident.phase ~= 'closing' or nil -- it is tried again if there is free room
  backends.note_error(resident.id, cause)
  if crashed and resident.failures == 1 then return loading.release(resident, 'unloaded') end
  resident.retry_at = now + math.min(FIRST_RETRY_MS * 2 ^ (resident.failures - 1), LONGEST_RETRY_MS)
  loading.release(resident, 'failed')
end

-- A launcher has left, or has not been heard from for a lease's time.
function loading.abandon(launcher)
  call('ZREM', K.launchers, launcher)
  for _, resident in ipairs(residents.all()) do
    if resident.launcher == launcher then
      backends.note_error(resident.id, 'Nothing runs the device ' .. resident.device .. '.')
      loading.release(resident, 'absent')
    end
  end
end

-- Forgets a backend that no worker has checked for long, unless it is only cold. Returns whether it is to be kept.
function loading.keeps(id)
  local resident = residents.find(id)
  if resident and resident.phase ~= 'absent' then return true end
  if resident then residents.delete(resident) end
  return false
end

return loading
