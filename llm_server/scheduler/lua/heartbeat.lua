#!lua flags=allow-oom
-- A web process says that it is alive and which backends its models have, and learns what has changed.
-- Arguments: web, retired (names that it has given up), routes, engines_version (the one that it knows),
--            jobs (whose places it wants), ledger_entries (blobs).
-- Result: a _News (heartbeat.py).
local now = require('store.clock').now
local script = require('store.script')
local backends = require('scheduler.backends')
local estimated_wait = require('scheduler.estimated_wait')
local jobs = require('scheduler.jobs')
local call = redis.call

local args = script.args()
local news = { wait_ms = 0, states = {}, engines = {}, places = {} }
news.was_unknown = call('ZADD', K.webs, now + CONST.LEASE_MS, args.web) == 1
news.subscribed = call('PUBSUB', 'NUMSUB', K.inbox .. args.web)[2] > 0
for _, web in ipairs(args.retired) do call('ZADD', K.webs, 0, web) end
for _, entry in ipairs(args.ledger_entries) do call('RPUSH', K.ledger, script.blob(entry)) end

for model, route in pairs(args.routes) do
  local before, name = backends.route_of(model), table.concat(route.backends, ',')
  -- A process that has just started has yet to learn the backends that launchers list.
  local changed = name ~= before and name ~= ''
  if changed then call('HSET', K.routes, model, name) end
  news.rerouted = news.rerouted or (changed and before ~= '')
  call('ZADD', K.routed, now, model)
end
for _, wait_ms in pairs(estimated_wait.of_newcomers(args.routes, true)) do
  news.wait_ms = math.max(news.wait_ms, wait_ms)
end

news.engines_version = call('GET', K.backends_version) or ''
if news.engines_version ~= args.engines_version then
  local listings = call('HGETALL', K.listings)
  news.listings = {}
  for i = 1, #listings, 2 do news.listings[listings[i]] = script.attach(listings[i + 1]) end
end
for _, id in ipairs(call('ZRANGE', K.backends, 0, -1)) do
  news.states[id] = backends.state(id)
  if news.engines_version ~= args.engines_version then
    news.engines[id] = script.attach(call('HGET', K.backend .. id, 'info'))
    news.refused_fields = news.refused_fields or {}
    news.refused_fields[id] = call('HGET', K.backend .. id, 'refused_fields') or ''
  end
end

for _, id in ipairs(args.jobs) do
  local job = jobs.load(id)
  if job and job.state == 'waiting' then news.places[id] = estimated_wait.of_job(job) end
end
return script.result(news)
