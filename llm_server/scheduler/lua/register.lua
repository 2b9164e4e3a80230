#!lua flags=allow-oom
-- A launcher says which devices it runs, and which backends can be loaded on them. Any that it leaves out retire.
-- Arguments: launcher, devices (by name, the MiB of each), entries (each an Entry, devices.py); and, from a launcher
--            that starts engines, listings (by device, a blob) and running (by backend, the number of its load).
-- Result: taken, a device that another launcher runs. Nothing has changed then.
local clock = require('store.clock')
local script = require('store.script')
local dispatch = require('scheduler.dispatch')
local loading = require('scheduler.loading')
local messages = require('scheduler.messages')
local residents = require('scheduler.residents')
local call, now = redis.call, clock.now

local args = script.args()
local launcher, running = args.launcher, args.running

for name in pairs(args.listings or {}) do
  local other = residents.device(name).launcher
  if other and other ~= launcher and (tonumber(call('ZSCORE', K.launchers, other)) or 0) > now then
    return script.result({ taken = name })
  end
end

local function publish_listings()
  for _, name in ipairs(call('HKEYS', K.listings)) do
    if residents.device(name).launcher == launcher then call('HDEL', K.listings, name) end
  end
  for name, listing in pairs(args.listings) do
    residents.device(name).launcher = launcher
    call('HSET', K.listings, name, script.blob(listing))
  end
  call('SET', K.backends_version, clock.microseconds)
end

-- Brings a resident's phase in line with the launcher's processes, after either of the two has restarted.
local function reconcile(resident)
  local load = running and running[resident.id]
  if load and not (residents.holds_memory(resident) and load == resident.load) then
    resident.load, resident.adopted, resident.preload = load, true, nil
    residents.set_phase(resident, 'loading')
  elseif running and not load and residents.holds_memory(resident) then
    loading.release(resident, 'unloaded')
  elseif resident.phase == 'absent' or resident.phase == 'failed' then
    resident.failures = nil
    residents.set_phase(resident, 'unloaded')
  end
  if residents.stays(resident) then resident.preload = nil end
end

if args.listings then publish_listings() end
for name, memory in pairs(args.devices) do
  residents.device(name).memory = memory
  residents.save_device(name)
end

local named = {}
for order, entry in ipairs(args.entries) do
  local resident = residents.find(entry.id)
  if not resident then
    resident = { id = entry.id, order = order, phase = 'absent', since = now, load = 0, loading_ms = 0 }
    residents.add(resident)
  end
  resident.engine, resident.device, resident.memory = entry.engine, entry.device, entry.memory
  resident.launcher, resident.order, resident.idle_ms, resident.retired = launcher, order, entry.idle_ms, nil
  resident.port, resident.preload = entry.port, resident.preload or entry.preload
  reconcile(resident)
  residents.save(resident)
  call('ZADD', K.backends, now, entry.id)
  named[entry.id] = true
end

for _, resident in ipairs(residents.all()) do
  local is_ours = resident.launcher == launcher or (resident.phase == 'absent' and args.devices[resident.device])
  if is_ours and not named[resident.id] then
    if resident.launcher == launcher then reconcile(resident) end
    resident.retired, resident.pinned, resident.preload = resident.retired or now, nil, nil
    residents.save(resident)
  end
end

call('ZADD', K.launchers, now + CONST.LEASE_MS, launcher)
residents.note_change()
dispatch.all()
messages.flush()
return script.result({})
