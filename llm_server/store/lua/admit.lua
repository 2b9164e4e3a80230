#!lua
-- Answer a request from the cache, join it to its twin in flight, or make a job of it.
-- ARGV: an Admission (queue.py); the web process; 's' if it streams, else 'p'; RQ's job data.
-- Result: {'hit', events}
--         {'shared' | 'miss' | 'bypass', job, jobs ahead, wait, token debt, events so far...}
--         {'refused', which limit, milliseconds until it may pass}
--include ending
--include forecast
--include cache
local job, web, streaming = cjson.decode(ARGV[1]), ARGV[2], ARGV[3]
local request, account = job.request, job.account
local MOST_WAITERS = 1000 -- on one job; the next makes a job of its own, so no step has unbounded work
local who = {
  account = account, key = job.key, created = now, priority = job.priority, cache = job.read and 'miss' or 'bypass',
  max_wait = not job.batch and job.max_wait or nil,
}
-- It was good when the request began, but a body can take long to arrive.
if job.key ~= '' and call('HEXISTS', K.key_ids, job.key) == 0 then return { 'refused', 'key', 0 } end

local function wait_on(id)
  call('HSET', K.waiters .. id, request, streaming .. web .. cjson.encode(who))
  call('HSET', K.web .. web, request, id)
end

-- Whether a worker is about to look at a backend, as after a reload. sweep.lua bounds the wait.
local function backend_expected()
  if call('ZCOUNT', K.workers, now, '+inf') == 0 then return false end
  for id in string.gmatch(call('HGET', K.routes, job.model) or '', '%w+') do
    local row = call('HMGET', K.backend .. id, 'up_until', 'drained')
    if row[1] ~= '0' and not row[2] and not string.find(job.unfit, id, 1, true) then return true end
  end
end

if job.read then
  local events = replay(request, account, job.key, job.entry, job.model)
  if events then return { 'hit', events } end
  local twin = job.share and call('GET', K.flight .. job.entry)
  twin = twin and call('HLEN', K.waiters .. twin) < MOST_WAITERS and load_job(twin)
  if twin then
    who.cache = 'shared'
    wait_on(twin.id)
    call('SADD', K.joined, twin.id)
    if who.max_wait then twin.deadline = math.min(twin.deadline or math.huge, now + who.max_wait) end
    if twin.state == 'waiting' then call('ZADD', K.waiting, twin.deadline or '+inf', twin.id) end
    twin.priorities = twin.priorities or { ['' .. twin.priority] = 1 }
    count_waiter(twin, job.priority, 1)
    local ahead, wait = 0, 0
    if twin.state == 'waiting' then ahead, wait = forecast(twin) end
    local result = { 'shared', twin.id, ahead, wait, math.ceil(debt(account, 'tokens', job.per_minute)) }
    if streaming == 's' then
      for _, events in ipairs(call('LRANGE', K.log .. twin.id, 0, -1)) do result[#result + 1] = events end
      if #result > 5 then call('HSET', K.job .. twin.id, 'sent', 1) end
    end
    return result
  end
end

local backends = backends_for(job)
if #backends == 0 and not backend_expected() then return { 'refused', 'backend', 2000 } end
local used = used_today(account, job.per_day)
if job.per_day > 0 and used + job.reserved > job.per_day then
  return { 'refused', 'tokens_per_day', (today + 1) * DAY - now }
end
local tokens = debt(account, 'tokens', job.per_minute) + job.reserved
if job.per_minute > 0 and tokens > job.per_minute then
  return { 'refused', 'tokens_per_minute', math.ceil((tokens - job.per_minute) * 60000 / job.per_minute) }
end

-- Slots are handed out as they free, so one that is free now is wanted by nobody who may run.
local load = K.load .. account
local row = call('HMGET', load, 'running', 'waiting', 'depth|' .. job.pool)
local slots = (job.max_running == 0 or (tonumber(row[1]) or 0) < job.max_running) and free_slots(backends, job.prompt < WORTH) or {}
if #slots == 0 and not job.batch then
  local turn = math.ceil((pace(account, job.pool)))
  if job.max_waiting > 0 and (tonumber(row[2]) or 0) >= job.max_waiting then return { 'refused', 'max_waiting', turn } end
  if (tonumber(call('HGET', K.pool .. job.pool, 'waiting')) or 0) >= job.max_queue then
    -- A full queue gives up the newest job of its heaviest account, unless that is this one.
    local heaviest = call('ZREVRANGE', K.depth .. job.pool, 0, 0, 'WITHSCORES')
    if heaviest[1] == account or tonumber(heaviest[2]) <= ((tonumber(row[3]) or 0) + 1) / job.weight then
      return { 'refused', 'max_queue', turn }
    end
    local victim
    for _, line in ipairs(lines_in(job.pool)) do
      local newest = call('ZRANGE', lane_of(line.name, heaviest[1]), -1, -1)[1]
      newest = newest and load_job(newest)
      if newest and not newest.batch then victim = newest end
    end
    if not victim then return { 'refused', 'max_queue', turn } end
    dismiss(victim, { status = 429, code = 'queue_full', retry_after = turn / 1000,
      message = 'The queue is full (max_queue), and this account had the most requests in it.' })
  end
end

owe(account, 'tokens', job.per_minute, tokens)
use_today(account, job.per_day, used + job.reserved)
count_job(job, 1)
call('HSET', load, 'weight', job.weight, 'max_running', job.max_running)
job.created, job.day, job.arrival = now, today, clock[1] .. string.format('%06d', clock[2])
if not job.batch then job.deadline = now + job.max_wait end
call('HSET', K.job .. job.id, 'data', ARGV[4])
if job.share then
  call('SET', K.flight .. job.entry, job.id)
  call('HSET', K.job .. job.id, 'shared', 1)
end
wait_on(job.id)

local ahead, wait = 0, 0
if #slots > 0 and call('EXISTS', K.lines) == 0 then
  raise_floor(job, lift(job))
  occupy(job, best_slot(job, slots))
else
  enqueue(job)
  if #slots > 0 then
    dispatch(job.pool)
    job = load_job(job.id)
  end
  if job.state == 'waiting' then
    ahead, wait, job.forecast = forecast(job)
    save_job(job)
  end
end
post()
return { who.cache, job.id, ahead, wait, job.per_minute > 0 and math.ceil(tokens) or 0 }
