-- Policy: which loaded models give their room up to a claim, and when. Nothing here changes anything.
-- docs/models.md explains the rules. Times are multiples of measured load times, so they suit any hardware.
local now = require('store.clock').now
local claims = require('scheduler.claims')
local job_stats = require('scheduler.job_stats')
local residents = require('scheduler.residents')
local swapping = {}

local LEAST_STAY = 4 -- of a busy model, which alone holds loading to a fifth of the time
local LONGEST_WAIT = 10 -- of a claim that is owed a turn, with its load, unless a least stay is in the way
-- Each load earns a device a rest from swapping, which ends at its `rested_at`. So, as far as LONGEST_WAIT allows,
-- loading takes a sixth of the time however many models take turns.
local TIME_PER_LOAD, LONGEST_REST = 6, 30
local PAUSE_MS = 2000 -- until running jobs have been paused

function swapping.rested_at_after(device, took_ms)
  return math.min(math.max(device.rested_at, now - took_ms) + TIME_PER_LOAD * took_ms, now + LONGEST_REST * took_ms)
end

-- Whether nothing has run on a loaded model for `ms`, and nothing that may run waits for it.
function swapping.is_idle(resident, ms)
  return now - residents.last_used(resident) >= ms and now >= (resident.held_until or 0)
    and not claims.waiting_for(resident)[1]
end

local function closing_ms(job) return math.min(job_stats.typical('', job.pool).ms, PAUSE_MS) end

-- The jobs that a claim competes with for a loaded model's room, and their highest priority.
local function rivals_on(resident)
  local rivals, priority = claims.waiting_for(resident), nil
  for _, job in ipairs(claims.running_on(resident)) do rivals[#rivals + 1] = job end
  for _, job in ipairs(rivals) do priority = math.max(priority or job.priority, job.priority) end
  return rivals, priority
end

local function is_owed(job, target, rivals)
  for _, rival in ipairs(claims.is_starved(target) and {} or rivals) do
    if claims.is_behind(job, rival, 0) then return false end
  end
  return true
end

-- How long it takes to get the room for `target`, and to load it. `job` is nil for the operator.
function swapping.swap_ms(job, target) return (job and closing_ms(job) or 0) + residents.load_ms(target) end

-- From a closing until `target` is loaded, if all the others that are wanted on its device go first.
local function lead_ms(job, target, wanted_ms)
  return math.max(wanted_ms[target.device] or 0, swapping.swap_ms(job, target))
end

-- When a busy model has had its turn. `lead` is as above.
local function turn_ends_at(resident, job, target, lead)
  local load_ms = residents.load_ms(resident)
  local waiting_since = math.max(target.wanted_at or now, claims.last_turn_of(job))
  local due_at = waiting_since + LONGEST_WAIT * math.max(load_ms, residents.load_ms(target)) - lead
  local rested_at = residents.device(resident.device).rested_at
  local at = math.max(resident.loaded_at + LEAST_STAY * load_ms, math.min(rested_at, due_at))
  -- With loads of a minute, that would outlast max_wait_seconds.
  local deadline = job.state == 'waiting' and job.deadline
  return deadline and math.min(at, math.max(resident.loaded_at + load_ms, deadline - 2 * lead)) or at
end

-- When a busy model is to close for a claim. Nil if the claim has no right to its room.
local function closes_at(resident, claim, target, wanted_ms)
  local job = claim.job
  if not job then return now end
  if claim.replica then return nil end
  local rivals, priority = rivals_on(resident)
  priority = priority or math.max(job.priority, CONST.BATCH_PRIORITY + 1) -- its client is between two requests
  if job.priority < priority then return nil end
  if job.priority > priority and priority == CONST.BATCH_PRIORITY then return now end
  local at = turn_ends_at(resident, job, target, lead_ms(job, target, wanted_ms))
  if job.priority > priority or residents.has_replica(resident) then
    return math.min(at, resident.loaded_at + LEAST_STAY * residents.load_ms(resident))
  end
  return is_owed(job, target, rivals) and at or nil
end

-- A load may hang. It gives its room up once it is both late and unwanted; after a failure, once it is either.
local function is_hopeless_load(resident)
  if resident.phase ~= 'loading' or residents.is_insisted_on(resident) then return false end
  -- Each try gets longer, since it may only be slower than was guessed.
  local is_late = now - resident.since >= (resident.failures or 1) * LONGEST_WAIT * residents.load_ms(resident)
  local is_unwanted = not claims.waiting_for(resident)[1]
  if resident.error then return is_late or is_unwanted end
  return is_late and is_unwanted
end

-- Who has to leave a device for `target`: nil if too few would, else a table of
-- victims, at (when all may), is_busy (by victim) and busy (how many are).
-- `wanted_ms` has, by device, how long all the models that are wanted there take to swap in.
function swapping.plan(claim, target, wanted_ms)
  local short, candidates = target.memory - residents.room_on(target.device, residents.stays), {}
  for _, resident in ipairs(short > 0 and residents.active_on(target.device) or {}) do
    if resident.phase == 'loaded' and not resident.pinned then
      local idle = swapping.is_idle(resident, residents.linger_ms(resident))
      local at = idle and now or closes_at(resident, claim, target, wanted_ms)
      if at then
        at = math.max(at, now, resident.held_until or 0)
        table.insert(candidates, { resident = resident, idle = idle, at = at, used = residents.last_used(resident) })
      end
    elseif is_hopeless_load(resident) then
      table.insert(candidates, { resident = resident, idle = true, at = now, used = 0 })
    end
  end
  table.sort(candidates, function(a, b)
    if a.idle ~= b.idle then return a.idle end
    if a.at ~= b.at then return a.at < b.at end
    return a.used < b.used or (a.used == b.used and a.resident.since < b.resident.since)
  end)
  local taken = 0
  while short > 0 and candidates[taken + 1] do
    taken = taken + 1
    short = short - candidates[taken].resident.memory
  end
  if short > 0 then return nil end
  local plan = { victims = {}, at = now, is_busy = {}, busy = 0 }
  for i = taken, 1, -1 do
    local each = candidates[i]
    if short + each.resident.memory <= 0 then -- a larger one that came after it makes room enough
      short = short + each.resident.memory
    else
      table.insert(plan.victims, each.resident)
      plan.is_busy[each.resident] = not each.idle
      plan.at, plan.busy = math.max(plan.at, each.at), plan.busy + (each.idle and 0 or 1)
    end
  end
  return plan
end

-- Whether a claim has waited so long that others may no longer take the room which it is collecting.
function swapping.is_overdue(target)
  return now - (target.wanted_at or now) >= LONGEST_WAIT * residents.load_ms(target)
end

local function ms_until_loaded(job, target)
  local load_ms = residents.load_ms(target)
  if target.phase == 'loading' then return math.max(target.since + load_ms - now, load_ms / 10) end
  if target.phase == 'reserved' then return swapping.swap_ms(job, target) end
  local plan = swapping.plan({ job = job }, target, {})
  if plan then return plan.at - now + (plan.busy > 0 and closing_ms(job) or 0) + load_ms end
  return LONGEST_WAIT * load_ms
end

-- How long until one of the `cold` backends, given by id, can run a job.
function swapping.expected_wait(job, cold)
  local soonest
  for _, id in ipairs(cold) do
    local target = residents.find(id)
    if target then soonest = math.min(soonest or math.huge, ms_until_loaded(job, target)) end
  end
  return soonest or 0
end

return swapping
