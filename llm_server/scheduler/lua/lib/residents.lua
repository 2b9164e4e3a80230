-- Accounting: which backends are on which device, and which of them hold its memory.
-- A resident is a backend that has to be loaded before it is used. scheduler/devices.py declares its fields.
--
--   unloaded --> reserved --> loading --> loaded --> closing --> stopping --> unloaded
--                                |
--                                +--> failed --> unloaded
--
-- `reserved` waits for others to leave, and `closing` for its jobs to end or pause. An unloaded one that cannot fit
-- beside pinned ones is `blocked`, and one whose launcher has gone is `absent`.
local clock = require('store.clock')
local backends = require('scheduler.backends')
local call = redis.call
local residents = {}

local HOLDS_MEMORY = { loading = true, loaded = true, closing = true, stopping = true }
local STAYS = { reserved = true, loading = true, loaded = true }
local LEAST_LINGER_MS, MOST_LINGER_MS = 200, 1000
local by_id, in_order -- read once in each script
local devices, active = {}, {} -- by device

local function read_all()
  by_id, in_order = {}, {}
  for i, stored in ipairs(call('HVALS', K.residents)) do
    in_order[i] = cjson.decode(stored)
    by_id[in_order[i].id] = in_order[i]
  end
  table.sort(in_order, function(a, b) return a.order < b.order or (a.order == b.order and a.id < b.id) end)
end

-- In the order of the settings.
function residents.all()
  if not in_order then read_all() end
  return in_order
end

function residents.find(id)
  if not by_id then read_all() end
  return by_id[id]
end

-- Those that could run a job, or the jobs of a queue.
function residents.fit_for(job)
  local found = {}
  for id in string.gmatch(job.route or '', '%w+') do
    if not string.find(job.unfit, id, 1, true) then found[#found + 1] = residents.find(id) end
  end
  return found
end

function residents.note_change() call('SET', K.residents_version, clock.microseconds) end

function residents.save(resident) call('HSET', K.residents, resident.id, cjson.encode(resident)) end

function residents.add(resident)
  table.insert(residents.all(), resident)
  by_id[resident.id] = resident
end

function residents.set_phase(resident, phase)
  resident.phase, resident.since, active[resident.device] = phase, clock.now, nil
  residents.save(resident)
  backends.set_phase(resident.id, phase)
  residents.note_change()
end

function residents.delete(resident)
  residents.set_phase(resident, 'absent')
  call('HDEL', K.residents, resident.id)
  backends.set_phase(resident.id, nil)
  backends.set_up_until(resident.id, 0)
end

-- Returns {memory, launcher, rested_at}. For `rested_at`, see swapping.lua.
function residents.device(name)
  devices[name] = devices[name] or cjson.decode(call('HGET', K.devices, name) or '{"memory": 0, "rested_at": 0}')
  return devices[name]
end

function residents.save_device(name) call('HSET', K.devices, name, cjson.encode(devices[name])) end

function residents.holds_memory(resident) return HOLDS_MEMORY[resident.phase] end

-- Whether it is loaded or on its way there.
function residents.stays(resident) return STAYS[resident.phase] end

-- Whether the operator has said that it is to have room. A pin counts for nothing while its model keeps failing.
function residents.is_insisted_on(resident)
  return resident.requested or (resident.pinned and not (resident.error and resident.retry_at))
end

-- Those that hold a device's memory, or have been promised some.
function residents.active_on(device)
  if not active[device] then
    active[device] = {}
    for _, resident in ipairs(residents.all()) do
      if resident.device == device and (HOLDS_MEMORY[resident.phase] or STAYS[resident.phase]) then
        table.insert(active[device], resident)
      end
    end
  end
  return active[device]
end

-- The memory that is left beside those for which `counts(resident)` is true.
function residents.room_on(device, counts)
  local room = residents.device(device).memory
  for _, resident in ipairs(residents.active_on(device)) do
    if counts(resident) then room = room - resident.memory end
  end
  return room
end

-- Whether the same engine stays on another device.
function residents.has_replica(resident)
  for _, other in ipairs(residents.all()) do
    if other.device ~= resident.device and other.engine == resident.engine and STAYS[other.phase] then return true end
  end
  return false
end

-- Whether the engine that it replaces still listens on the port that the settings give to both.
function residents.port_is_taken(resident)
  for _, other in ipairs(resident.port and residents.all() or {}) do
    if other.port == resident.port and other.launcher == resident.launcher and HOLDS_MEMORY[other.phase] then
      return true
    end
  end
  return false
end

-- When a loaded one last had a job. A slot is scored by when it was freed, so this costs a job nothing.
function residents.last_used(resident)
  if call('EXISTS', K.busy .. resident.id) == 1 then return clock.now end
  local freed = call('ZRANGE', K.free .. resident.id, -1, -1, 'WITHSCORES')[2]
  return math.max(tonumber(freed) or 0, resident.loaded_at or 0)
end

-- How long it takes to load. Until that has been measured: a second, and one more for each GB.
function residents.load_ms(resident) return resident.load_ms or 1000 + resident.memory end

-- How long after its last job it is still in use: a client between two requests has not left its model idle.
function residents.linger_ms(resident)
  return math.min(math.max(residents.load_ms(resident) / 10, LEAST_LINGER_MS), MOST_LINGER_MS)
end

return residents
