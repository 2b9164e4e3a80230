-- The state of each backend. Every reader gets it from `backends.state`; scheduler/backends.py names the states.
--
-- Health checks say whether a backend is up, and its jobs say whether it works. Each job that it fails is a strike,
-- and any that it completes clears them all. With a few strikes it is failing, and is given only a trial job now
-- and then, at growing intervals: a circuit breaker.
local now = require('store.clock').now
local call = redis.call
local backends = {}

local FAILING_STRIKES = 3
local FIRST_TRIAL_MS, LONGEST_TRIAL_MS = 2000, 300000 -- from the last strike to the next trial
-- A backend on a device has a phase (residents.lua). Only while that is 'loaded' do its health checks count.
local STATE_OF_PHASE = {
  unloaded = 'unloaded', reserved = 'loading', loading = 'loading', closing = 'unloading', stopping = 'unloading',
  failed = 'down', blocked = 'down', absent = 'down',
}
local COLD = { unloaded = true, loading = true, unloading = true }
local records = {} -- by backend, read once in each script

local function read(id)
  local up_until, drained, strikes, struck_at, failed_trials, excused, phase = unpack(
    call('HMGET', K.backend .. id, 'up_until', 'drained', 'strikes', 'struck_at', 'failed_trials', 'excused', 'phase'))
  local record = {
    strikes = tonumber(strikes) or 0, struck_at = tonumber(struck_at) or 0,
    failed_trials = tonumber(failed_trials) or 0, excused = excused, phase = phase,
  }
  if STATE_OF_PHASE[phase] then
    record.health = STATE_OF_PHASE[phase]
  elseif up_until == '0' then
    record.health = 'down'
  elseif (tonumber(up_until) or 0) <= now then
    record.health = 'unchecked'
  else
    record.health = record.strikes < FAILING_STRIKES and 'ready' or 'failing'
  end
  record.state = drained and 'draining' or record.health
  return record
end

-- Returns {state, health (the state apart from draining), strikes, struck_at, failed_trials, excused, phase}.
function backends.record(id)
  records[id] = records[id] or read(id)
  return records[id]
end

local function write(id, ...)
  call('HSET', K.backend .. id, ...)
  records[id] = nil
end

function backends.state(id) return backends.record(id).state end

-- The backend counts as up until `time`. A time of 0 marks it down.
function backends.set_up_until(id, time)
  -- An engine that was down may have been mended, so its next trial is due at once.
  if time ~= 0 and backends.state(id) == 'down' then write(id, 'struck_at', 0, 'failed_trials', 0) end
  write(id, 'up_until', time)
end

-- Nil takes the backend off its device.
function backends.set_phase(id, phase)
  if phase then call('HSET', K.backend .. id, 'phase', phase) else call('HDEL', K.backend .. id, 'phase') end
  records[id] = nil
end

function backends.note_error(id, detail) call('HSET', K.backend .. id, 'error', detail, 'error_at', now) end

-- The job's backend has failed it.
function backends.strike(job)
  local record = backends.record(job.backend)
  local was_trial = record.strikes >= FAILING_STRIKES and job.started >= record.struck_at
  write(job.backend, 'strikes', record.strikes + 1, 'struck_at', now,
    'failed_trials', record.failed_trials + (was_trial and 1 or 0))
end

-- Takes back the strike for a job that other backends have failed as well, since its request is the likely cause.
-- That excuse serves one account: once a second one's requests fail everywhere too, the engines are at fault.
function backends.excuse(id, account)
  local record = backends.record(id)
  if record.strikes > 0 and (record.excused or account) == account then
    write(id, 'strikes', record.strikes - 1, 'excused', account)
  end
end

-- The backend has completed a job.
function backends.clear_strikes(id)
  local record = backends.record(id)
  if record.strikes == 0 and not record.excused then return end
  call('HDEL', K.backend .. id, 'strikes', 'struck_at', 'failed_trials', 'excused')
  records[id] = nil
end

-- Whether a backend with strikes should get a job now, to show whether it works again.
function backends.trial_is_due(id)
  local record = backends.record(id)
  local due_at = record.struck_at + math.min(FIRST_TRIAL_MS * 2 ^ record.failed_trials, LONGEST_TRIAL_MS)
  return record.strikes > 0 and now >= due_at and call('EXISTS', K.busy .. id) == 0
end

-- A model's route is the ids of its backends, with commas between. Empty if no web process has the model.
function backends.route_of(model) return call('HGET', K.routes, model) or '' end

-- The backends in `state` that can run a job, or the jobs of a queue.
function backends.fit_for(job, state)
  local found = {}
  for id in string.gmatch(job.route or '', '%w+') do
    if not string.find(job.unfit, id, 1, true) and backends.state(id) == state then found[#found + 1] = id end
  end
  return found
end

-- The backends that may be given a job, or the jobs of a queue: those that are ready, and failing ones whose trial
-- is due. With none ready it is all that are failing, so that a model's last engine is never locked out.
function backends.usable_for(job)
  local usable = backends.fit_for(job, 'ready')
  local none_ready = #usable == 0
  for _, id in ipairs(backends.fit_for(job, 'failing')) do
    if none_ready or backends.trial_is_due(id) then usable[#usable + 1] = id end
  end
  return usable
end

-- The backends that could run a job, or the jobs of a queue, once they have been loaded.
function backends.cold_for(job)
  local found = {}
  for id in string.gmatch(job.route or '', '%w+') do
    if COLD[backends.state(id)] and not string.find(job.unfit, id, 1, true) then found[#found + 1] = id end
  end
  return found
end

-- Whether a job, or the jobs of a queue, can run only after a load.
function backends.awaits_load(job) return backends.cold_for(job)[1] ~= nil and not backends.usable_for(job)[1] end

return backends
