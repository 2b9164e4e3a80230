#!lua flags=allow-oom
-- A web process says that it is alive and which backends its models have, and catches up.
-- ARGV: a Pulse (presence.py); ledger entries.
-- Result: {1 if Redis did not know the process, backends version, {backend, EngineInfo, ...} unless that version is known,
--          the longest wait for a newcomer, {jobs ahead, wait, ...} for the jobs asked about (-1: not waiting)}
--include outlook
local pulse = cjson.decode(ARGV[1])
local new = call('ZADD', K.webs, now + LEASE, pulse.web)
for _, web in ipairs(pulse.retired) do call('ZADD', K.webs, 0, web) end
for i = 2, #ARGV do call('RPUSH', K.ledger, ARGV[i]) end

local longest = 0
for model, route in pairs(pulse.routes) do
  call('HSET', K.routes, model, table.concat(route.backends, ','))
  call('ZADD', K.routed, now, model)
  longest = math.max(longest, outlook(model, route.pool))
end

local version, engines = call('GET', K.backends_version) or '', {}
if version ~= pulse.version then
  for _, backend in ipairs(call('ZRANGE', K.backends, 0, -1)) do
    local info = call('HGET', K.backend .. backend, 'info')
    if info then engines[#engines + 1], engines[#engines + 2] = backend, info end
  end
end

local places = {}
for i, id in ipairs(pulse.jobs) do
  local job, ahead, wait = load_job(id), -1, 0
  if job and job.state == 'waiting' then ahead, wait = forecast(job) end
  places[2 * i - 1], places[2 * i] = ahead, wait
end
return { new, version, engines, longest, places }
