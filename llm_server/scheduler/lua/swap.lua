#!lua flags=allow-oom
-- A launcher's heartbeat, several times a second: it says which engines have ended, and every device moves a step on.
-- All decisions to load and unload are made here, so that no request's own path does any work for them.
-- Arguments: launcher, ended (each an Ended), logs (by backend, the end of each log that has grown).
-- Result: an Orders. Both are in devices.py.
local now = require('store.clock').now
local script = require('store.script')
local backends = require('scheduler.backends')
local claims = require('scheduler.claims')
local failures = require('scheduler.failures')
local jobs = require('scheduler.jobs')
local loading = require('scheduler.loading')
local messages = require('scheduler.messages')
local queues = require('scheduler.queues')
local requests = require('scheduler.requests')
local residents = require('scheduler.residents')
local swapping = require('scheduler.swapping')
local call = redis.call

local MOST_FAILED = 200 -- jobs of one queue in one call, so that other clients of Redis get their turn
local RETIRED_MS = 4000 -- a web process may take 3 s to follow a reload
local PRELOAD_ALONE_MS = 10000 -- models are preloaded one by one, but one that hangs holds the next up only so long

local args = script.args()
if not call('ZSCORE', K.launchers, args.launcher) then return script.result({ registered = false }) end
call('ZADD', K.launchers, now + CONST.LEASE_MS, args.launcher)

local function is_pinned(resident) return resident.pinned and residents.is_insisted_on(resident) end

local function retry_or_block(resident)
  if resident.phase == 'failed' and now < resident.retry_at then return end
  local fits = resident.pinned or resident.memory <= residents.room_on(resident.device, is_pinned)
  local phase = fits and 'unloaded' or 'blocked'
  if phase == resident.phase then return end
  if not fits then backends.note_error(resident.id, CONST.NO_ROOM) end
  residents.set_phase(resident, phase)
end

local function close_if_unused(resident)
  local idle_ms = not resident.pinned and resident.idle_ms
  if resident.retired then idle_ms = now - resident.retired >= RETIRED_MS and 0 end
  if idle_ms and swapping.is_idle(resident, idle_ms) then loading.close(resident) end
end

-- Those who wanted it have left, so the models that were closed for it need not go.
local function cancel_reservation(resident)
  loading.release(resident, 'unloaded')
  for _, other in ipairs(residents.active_on(resident.device)) do
    local was_victim = other.phase == 'closing' and other.closed_for == resident.id
    if was_victim and other.memory <= residents.room_on(other.device, residents.stays) then loading.reopen(other) end
  end
end

local function tidy(resident)
  local phase = resident.phase
  if resident.retired and not residents.holds_memory(resident) then
    residents.delete(resident)
  elseif phase == 'unloaded' or phase == 'blocked' or phase == 'failed' then
    retry_or_block(resident)
  elseif phase == 'loaded' then
    close_if_unused(resident)
  elseif phase == 'reserved' and resident.caused_by and not claims.waiting_for(resident)[1] then
    cancel_reservation(resident)
  end
end

-- A reload may have made a device smaller, or a model larger. The last in the settings leave first.
local function close_if_overfull()
  local all = residents.all()
  for i = #all, 1, -1 do
    local may_leave = all[i].phase == 'loaded' and not all[i].pinned
    if may_leave and residents.room_on(all[i].device, residents.stays) < 0 then loading.close(all[i]) end
  end
end

-- Notes since when each model has been wanted. Returns, by device, how long all of those take to swap in.
local function note_wanted(all)
  local wanted, wanted_ms = {}, {}
  for _, claim in ipairs(all) do
    for _, target in ipairs(claim.targets) do
      if not wanted[target] and not claim.replica then
        wanted_ms[target.device] = (wanted_ms[target.device] or 0) + swapping.swap_ms(claim.job, target)
      end
      wanted[target] = true
    end
  end
  for _, resident in ipairs(residents.all()) do
    if (wanted[resident] or false) ~= (resident.wanted_at ~= nil) and resident.phase ~= 'absent' then
      resident.wanted_at = wanted[resident] and now or nil
      residents.save(resident)
    end
  end
  return wanted_ms
end

local function disturbs_less(plan, other)
  return not other or plan.busy < other.busy or (plan.busy == other.busy and #plan.victims < #other.victims)
end

-- Whether a claim that waits for its time needs only room that `plan` is freeing.
local function can_take_over(deferred, plan)
  for _, victim in ipairs(deferred.plan.victims) do
    if plan.is_busy[victim] == nil then return false end
  end
  return deferred.target.phase == 'unloaded' and not residents.has_replica(deferred.target)
end

-- `kept` has the devices that an overdue claim is collecting room on. `deferred` has the claims before this one that
-- wait for a turn to end: whoever ends it, the room goes to the first in order.
local function grant(claim, wanted_ms, kept, deferred)
  local best, chosen, awaited
  for _, target in ipairs(claim.targets) do
    if target.phase ~= 'unloaded' then return end -- an earlier claim has brought the same model
    local lasted = not claim.replica or now - target.wanted_at >= residents.load_ms(target)
    local plan = lasted and not kept[target.device] and swapping.plan(claim, target, wanted_ms)
    if plan and plan.at <= now and disturbs_less(plan, best) then best, chosen = plan, target end
    if plan and swapping.is_overdue(target) then awaited = awaited or target.device end
    if plan and plan.at > now and not claim.replica then
      table.insert(deferred, { job = claim.job, target = target, plan = plan })
    end
  end
  for _, earlier in ipairs(best and best.busy > 0 and deferred or {}) do
    if earlier.job ~= claim.job and can_take_over(earlier, best) then
      return loading.reserve(earlier.target, earlier.job, earlier.plan)
    end
  end
  if best then return loading.reserve(chosen, claim.job, best) end
  if awaited then kept[awaited] = true end
end

local function preload(resident)
  local waits = false
  local fits = resident.memory <= residents.room_on(resident.device, residents.stays)
    and not residents.port_is_taken(resident)
  for _, other in ipairs(residents.active_on(resident.device)) do
    local is_arriving = other.phase == 'reserved' or (other.phase == 'loading' and now - other.since < PRELOAD_ALONE_MS)
    waits = waits or (fits and is_arriving) or (not fits and other.retired ~= nil)
  end
  if waits then return end
  local is_wanted = fits and backends.state(resident.id) == 'unloaded' and not residents.has_replica(resident)
  if is_wanted then return loading.reserve(resident, nil, { victims = {} }) end
  resident.preload = nil
  residents.save(resident)
end

local function has_room(resident)
  return resident.memory <= residents.room_on(resident.device, residents.holds_memory)
    and not residents.port_is_taken(resident)
end

-- Paused jobs go on waiting, as they do for any engine that is down.
local function fail_waiters(queue)
  if queue.paused or backends.usable_for(queue)[1] or backends.cold_for(queue)[1] then return end
  for _, resident in ipairs(residents.fit_for(queue)) do
    if resident.phase == 'failed' or resident.phase == 'blocked' then
      local failure = failures.not_loaded(resident.phase == 'failed' and resident.error or CONST.NO_ROOM)
      for _, id in ipairs(queues.ids(queue, MOST_FAILED)) do
        local job = jobs.load(id) -- it may have ended with another part of the same job
        if job then requests.fail_all(job, failure) end
      end
      return
    end
  end
end

for id, text in pairs(args.logs) do call('HSET', K.backend .. id, 'log', text) end
for _, ended in ipairs(args.ended) do
  local resident = residents.find(ended.id)
  if resident and resident.load == ended.load and residents.holds_memory(resident) then
    loading.note_end(resident, ended.cause, ended.public_cause)
  end
end
for _, resident in ipairs(residents.all()) do tidy(resident) end
close_if_overfull()

local all, kept, deferred = claims.in_order(), {}, {}
local wanted_ms = note_wanted(all)
for _, claim in ipairs(all) do grant(claim, wanted_ms, kept, deferred) end

local orders = { registered = true, calm = true, residents = {} }
for _, resident in ipairs(residents.all()) do
  local phase = resident.phase
  if resident.preload and (phase == 'unloaded' or phase == 'blocked') and not kept[resident.device] then
    preload(resident)
  elseif phase == 'closing' and call('EXISTS', K.busy .. resident.id) == 0 then
    residents.set_phase(resident, 'stopping')
  elseif phase == 'loaded' and wanted_ms[resident.device] and not resident.pinned then
    loading.charge_idle_slots(resident)
  end
  if resident.phase == 'reserved' and has_room(resident) then loading.begin(resident) end
  orders.calm = orders.calm and resident.phase == 'loaded'
  if resident.launcher == args.launcher and (resident.phase ~= 'unloaded' or resident.preload) then
    orders.residents[resident.id] = { phase = resident.phase, load = resident.load, preload = resident.preload }
  end
end
for _, queue in ipairs(queues.in_pool(nil)) do fail_waiters(queue) end
messages.flush()
return script.result(orders)
