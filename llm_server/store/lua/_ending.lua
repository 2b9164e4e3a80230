-- How requests and jobs end. Every way out passes through conclude, so that no count can leak.
--include mail
--include ledger
--include limits
--include dispatch
local NOTHING = { prompt = 0, completion = 0, cached = 0 }
local LEFT = { status = 499, code = 'client_left' }
local ATTEMPTS = 3

local function details(waiter) return cjson.decode(string.sub(waiter, 18)) end

local function stop_sharing(job)
  if job.share and call('GET', K.flight .. job.entry) == job.id then call('DEL', K.flight .. job.entry) end
end

-- outcome: its usage, and `hold` for its slot. rest: the events not yet sent. whole: all of them.
local function conclude(job, failure, outcome, rest, whole)
  if job.state == 'waiting' then
    dequeue(job)
  else
    vacate(job, outcome.prompt - outcome.cached + 2 * outcome.completion, outcome.hold)
  end
  settle_tokens(job, outcome.prompt + outcome.completion)
  count_job(job, -1)
  stop_sharing(job)
  local waiters = call('HGETALL', K.waiters .. job.id)
  for i = 1, #waiters, 2 do
    local request, waiter = waiters[i], waiters[i + 1]
    if failure then
      tell(request, waiter, 'x', cjson.encode(failure))
    else
      tell(request, waiter, 'z', streams(waiter) and rest or whole)
    end
    call('HDEL', K.web .. web_of(waiter), request)
    record(request, details(waiter), job, failure, (not failure or request == job.request) and outcome or NOTHING)
  end
  -- The account that started the job pays for it, even if it did not stay.
  if job.starter then record(job.request, job.starter, job, job.starter.failure, outcome) end
  if job.priorities then call('SREM', K.joined, job.id) end
  call('DEL', K.job .. job.id, K.waiters .. job.id, K.log .. job.id)
end

-- A job that others have joined counts its waiters at each priority, and waits at the highest.
local function count_waiter(job, priority, step)
  local counts, highest = job.priorities, -math.huge
  counts['' .. priority] = (counts['' .. priority] or 0) + step
  for each, count in pairs(counts) do
    if count > 0 then highest = math.max(highest, tonumber(each)) end
  end
  if job.state == 'waiting' and highest ~= job.priority and highest > -math.huge then
    dequeue(job)
    job.priority = highest
    enqueue(job)
  end
  save_job(job)
end

-- One request stops waiting. The job goes on for any others, and is cancelled with the last.
local function leave(job, request, failure)
  local waiter = call('HGET', K.waiters .. job.id, request)
  if not waiter then return end
  local who = details(waiter)
  call('HDEL', K.waiters .. job.id, request)
  call('HDEL', K.web .. web_of(waiter), request)
  if failure ~= LEFT then tell(request, waiter, 'x', cjson.encode(failure)) end
  if request == job.request then
    who.failure = failure
    job.starter = who
    save_job(job)
  else
    record(request, who, job, failure, NOTHING)
  end
  if job.priorities then count_waiter(job, who.priority, -1) end
  if call('EXISTS', K.waiters .. job.id) == 1 then return end
  if job.state == 'running' then
    -- The slot stays leased until the worker has really stopped the engine.
    stop_sharing(job)
    call('HSET', K.job .. job.id, 'cancelled', 1)
  else
    conclude(job, LEFT, NOTHING)
  end
end

local function dismiss(job, failure)
  for _, request in ipairs(call('HKEYS', K.waiters .. job.id)) do leave(job, request, failure) end
end

-- A job whose backend or worker failed starts again at the head of its lane, unless a client has
-- already seen some of its reply.
local function retry(job, failure, outcome)
  local row = call('HMGET', K.job .. job.id, 'sent', 'cancelled')
  if job.state == 'running' then job.failures, job.restarted = (job.failures or 0) + 1, now end
  if row[2] then return conclude(job, failure, outcome) end
  if row[1] or (job.failures or 0) >= ATTEMPTS then
    return conclude(job, failure, { prompt = 0, completion = 0, cached = 0, hold = outcome.hold })
  end
  vacate(job, 0, outcome.hold)
  call('HDEL', K.job .. job.id, 'holder')
  call('DEL', K.log .. job.id)
  enqueue(job)
end
