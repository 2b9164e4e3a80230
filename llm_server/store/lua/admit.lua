#!lua
-- Answer a request from the cache, join it to its twin in flight, or make a job of it.
-- ARGV: an Admission (admission.py); the web process; 's' if it streams, else 'p'; RQ's job data;
--       if enter.lua was skipped, a Presumption (callers.py), field by field.
-- Result: nil if the presumption is wrong, else {request debt or '', token debt, verdict}, the verdict being
--         {'hit', events}
--         {'shared' | 'miss' | 'bypass', job, jobs ahead, wait, events so far...}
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
local limits = limits_of(account)
local tokens = debt(limits, 'tokens', job.per_minute)

local function wait_on(id)
  call('HSET', K.waiters .. id, request, streaming .. web .. cjson.encode(who))
  call('HSET', K.web .. web, request, id)
end

local function reuse()
  local events = replay(request, account, job.key, job.entry, job.model)
  if events then return { 'hit', events } end
  local twin = job.share and call('GET', K.flight .. job.entry)
  twin = twin and call('HLEN', K.waiters .. twin) < MOST_WAITERS and load_job(twin)
  if not twin then return end
  who.cache = 'shared'
  wait_on(twin.id)
  call('SADD', K.joined, twin.id)
  if who.max_wait then twin.deadline = math.min(twin.deadline or math.huge, now + who.max_wait) end
  if twin.state == 'waiting' then call('ZADD', K.waiting, twin.deadline or '+inf', twin.id) end
  twin.priorities = twin.priorities or { ['' .. twin.priority] = 1 }
  count_waiter(twin, job.priority, 1)
  local verdict = { 'shared', twin.id, 0, 0 }
  if twin.state == 'waiting' then verdict[3], verdict[4] = forecast(twin) end
  if streaming == 's' then
    for _, events in ipairs(call('LRANGE', K.log .. twin.id, 0, -1)) do verdict[#verdict + 1] = events end
    if #verdict > 4 then call('HSET', K.job .. twin.id, 'sent', 1) end
  end
  return verdict
end

-- Whether a worker is about to look at a backend, as after a reload. sweep.lua bounds the wait.
local function backend_expected()
  if call('ZCOUNT', K.workers, now, '+inf') == 0 then return false end
  for id in string.gmatch(call('HGET', K.routes, job.model) or '', '%w+') do
    local row = call('HMGET', K.backend .. id, 'up_until', 'drained')
    if row[1] ~= '0' and not row[2] and not string.find(job.unfit, id, 1, true) then return true end
  end
end

-- Returns the limit in the way, if there is one.
-- A full queue gives up the newest job of its heaviest account, unless that is this one.
local function make_room(turn)
  local row = call('HMGET', K.load .. account, 'waiting', 'depth|' .. job.pool)
  if job.max_waiting > 0 and (tonumber(row[1]) or 0) >= job.max_waiting then return 'max_waiting' end
  if (tonumber(call('HGET', K.pool .. job.pool, 'waiting')) or 0) < job.max_queue then return end
  local heaviest = call('ZREVRANGE', K.depth .. job.pool, 0, 0, 'WITHSCORES')
  if heaviest[1] == account or tonumber(heaviest[2]) <= ((tonumber(row[2]) or 0) + 1) / job.weight then return 'max_queue' end
  local victim
  for _, line in ipairs(lines_in(job.pool)) do
    local newest = call('ZRANGE', lane_of(line.name, heaviest[1]), -1, -1)[1]
    newest = newest and load_job(newest)
    if newest and not newest.batch then victim = newest end
  end
  if not victim then return 'max_queue' end
  dismiss(victim, { status = 429, code = 'queue_full', retry_after = turn / 1000,
    message = 'The queue is full (max_queue), and this account had the most requests in it.' })
end

local function place(slots)
  if #slots > 0 and #lines_in(nil) == 0 then
    local counter, lifted = lift(job)
    if not lifted then raise_floor(job, counter) end
    occupy(job, best_slot(job, slots))
    return 0, 0
  end
  enqueue(job)
  if #slots > 0 then
    dispatch(job.pool)
    job = load_job(job.id)
  end
  if job.state ~= 'waiting' then return 0, 0 end
  local ahead, wait
  ahead, wait, job.forecast = forecast(job)
  save_job(job)
  return ahead, wait
end

local function start()
  local backends = backends_for(job)
  if #backends == 0 and not backend_expected() then return { 'refused', 'backend', 2000 } end
  if job.per_day > 0 and limits.used + job.reserved > job.per_day then
    return { 'refused', 'tokens_per_day', (today + 1) * DAY - now }
  end
  local excess = tokens + job.reserved - job.per_minute
  if job.per_minute > 0 and excess > 0 then
    return { 'refused', 'tokens_per_minute', math.ceil(excess * 60000 / job.per_minute) }
  end

  -- Slots are handed out as they free, so one that is free now is wanted by nobody who may run.
  local load = K.load .. account
  local row = call('HMGET', load, 'running', 'weight', 'max_running')
  local allowed = job.max_running == 0 or (tonumber(row[1]) or 0) < job.max_running
  local slots = allowed and free_slots(backends, job.prompt < WORTH) or {}
  if #slots == 0 and not job.batch then
    local turn = math.ceil((pace(account, job.pool)))
    local limit = make_room(turn)
    if limit then return { 'refused', limit, turn } end
  end

  if job.per_minute > 0 then tokens = tokens + job.reserved end
  owe(limits, 'tokens', job.per_minute, tokens)
  use_today(limits, job.per_day, limits.used + job.reserved)
  count_job(job, 1)
  if tonumber(row[2]) ~= job.weight or tonumber(row[3]) ~= job.max_running then
    call('HSET', load, 'weight', job.weight, 'max_running', job.max_running)
  end
  job.created, job.day, job.arrival = now, today, clock[1] .. string.format('%06d', clock[2])
  if not job.batch then job.deadline = now + job.max_wait end
  job.read, job.max_wait, job.max_waiting, job.max_queue = nil, nil, nil, nil -- no later step needs these
  call('HSET', K.job .. job.id, 'data', ARGV[4], 'shared', job.share and 1 or 0)
  if job.share then call('SET', K.flight .. job.entry, job.id) end
  wait_on(job.id)
  return { who.cache, job.id, place(slots) }
end

local requests = ''
if ARGV[5] then
  local stored, expires = call('MGET', K.key .. ARGV[5], K.account .. account), tonumber(ARGV[8])
  if stored[1] ~= ARGV[6] or stored[2] ~= ARGV[7] or (expires > 0 and expires * 1000 <= now) then return nil end
  local allowed
  allowed, requests = count_request(limits, tonumber(ARGV[9]))
  if not allowed then return nil end
elseif job.key ~= '' and call('HEXISTS', K.key_ids, job.key) == 0 then
  -- It was good when the request began, but a body can take long to arrive.
  return { '', 0, { 'refused', 'key', 0 } }
end
local verdict = job.read and reuse() or start()
save_limits(limits)
post()
return { tostring(requests), math.ceil(tokens), verdict }
