#!lua flags=allow-oom
-- The operator loads, pins, unpins or unloads a model. swap.lua does the rest.
-- Arguments: ids (the model's backends), action.
-- Result: refused, the reason why nothing has changed: 'absent' or 'pinned'.
local script = require('store.script')
local backends = require('scheduler.backends')
local loading = require('scheduler.loading')
local residents = require('scheduler.residents')

local args, own = script.args(), {}
for _, id in ipairs(args.ids) do
  local resident = residents.find(id)
  if resident and resident.phase ~= 'absent' then own[#own + 1] = resident end
end
if not own[1] then return script.result({ refused = 'absent' }) end

local function room_beside_pinned(resident)
  local room = residents.device(resident.device).memory
  for _, other in ipairs(residents.all()) do
    if other.pinned and other ~= resident and other.device == resident.device then room = room - other.memory end
  end
  return room
end

-- Where it is already, or else the device with the most room.
local function best_place()
  local best, best_room
  for _, resident in ipairs(own) do
    if backends.state(resident.id) ~= 'draining' and resident.memory <= room_beside_pinned(resident) then
      if residents.stays(resident) then return resident end
      local room = residents.room_on(resident.device, residents.stays)
      if not best or room > best_room then best, best_room = resident, room end
    end
  end
  return best
end

if args.action == 'load' or args.action == 'pin' then
  local resident = best_place()
  if not resident then return script.result({ refused = 'pinned' }) end
  resident.pinned = resident.pinned or args.action == 'pin' or nil
  resident.requested, resident.retry_at = resident.phase ~= 'loaded' or nil, resident.retry_at and 0
  if resident.phase == 'reserved' then resident.caused_by = nil end -- so that it comes even if they all leave
  residents.save(resident)
  return script.result({})
end

for _, resident in ipairs(own) do
  resident.pinned, resident.requested, resident.preload = nil, nil, nil
  residents.save(resident)
  if args.action == 'unload' then
    if residents.holds_memory(resident) and resident.phase ~= 'stopping' then loading.close(resident) end
    if resident.phase == 'reserved' then loading.release(resident, 'unloaded') end
  end
end
return script.result({})
