#!lua flags=allow-oom
-- A worker says how it found a backend. The backend is up for as long as any worker says so.
-- Arguments: backend, worker, load (the one that was checked, if it is on a device);
--            then either info (its EngineInfo, a blob) and slots, or else problem.
-- Result: needed, if a model still routes to the backend, or a job holds or waits for one of its slots.
local clock = require('store.clock')
local script = require('store.script')
local backends = require('scheduler.backends')
local dispatch = require('scheduler.dispatch')
local loading = require('scheduler.loading')
local messages = require('scheduler.messages')
local queues = require('scheduler.queues')
local residents = require('scheduler.residents')
local slot_cache = require('scheduler.slot_cache')
local slots = require('scheduler.slots')
local call, now = redis.call, clock.now

local args = script.args()
local id, reports = args.backend, K.health_reports .. args.backend

-- An engine that has changed or been away may take the fields that it used to refuse.
local function forget_refused_fields()
  if call('HDEL', K.backend .. id, 'refused_fields') == 1 then call('SET', K.backends_version, clock.microseconds) end
end

local function report_up(info)
  call('ZADD', reports, now + CONST.LEASE_MS, args.worker)
  backends.set_up_until(id, now + CONST.LEASE_MS)
  if call('HGET', K.backend .. id, 'info') == info then return end
  call('HSET', K.backend .. id, 'info', info)
  call('SET', K.backends_version, clock.microseconds)
  slot_cache.clear(id)
  forget_refused_fields()
  slots.resize(id, args.slots)
end

local function report_down()
  call('ZREM', reports, args.worker)
  local others_until = call('ZRANGE', reports, -1, -1, 'WITHSCORES')[2]
  backends.set_up_until(id, tonumber(others_until) or 0)
  -- That a model is not up while it loads is no news, and would hide why its last engine ended.
  if backends.record(id).health ~= 'loading' then backends.note_error(id, args.problem) end
  if others_until then return end
  slot_cache.clear(id)
  forget_refused_fields()
  loading.take_back_leases(id)
end

local function is_needed()
  if backends.record(id).phase then return true end
  for _, route in ipairs(call('HVALS', K.routes)) do
    if string.find(route, id, 1, true) then return true end
  end
  for _, queue in ipairs(queues.in_pool(nil)) do
    if string.find(queue.route, id, 1, true) then return true end
  end
  return call('EXISTS', K.busy .. id) == 1
end

call('ZADD', K.backends, now, id)
call('ZREMRANGEBYSCORE', reports, '-inf', now)
local resident = args.load and residents.find(id)
if args.load and not (resident and resident.load == args.load and residents.holds_memory(resident)) then
  return script.result({ needed = true }) -- the engine that was checked has been unloaded since
end
if args.info then report_up(script.blob(args.info)) else report_down() end
if args.info and resident and resident.phase == 'loading' then loading.complete(resident) end
dispatch.all()
messages.flush()
return script.result({ needed = is_needed() })
