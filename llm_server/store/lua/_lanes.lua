-- Fair order by virtual token counters (Sheng et al., OSDI 2024).
-- A pool is the models that share backends. An account has a counter in each rank, which is a pool
-- and a priority. Its waiting jobs stand in its lane of a line, oldest first.
--include base
local IDLE = 600000 -- how long the counters and pace of an idle account are kept

-- Returns the job, whose state is 'waiting', 'leased' (it has a slot) or 'running', and who runs it.
local function load_job(id)
  local row = call('HMGET', K.job .. id, 'job', 'holder')
  local job = row[1] and cjson.decode(row[1])
  if row[2] then job.state = 'running' end
  return job, row[2]
end

local function save_job(job) call('HSET', K.job .. job.id, 'job', cjson.encode(job)) end

local function rank_of(job) return job.pool .. '|' .. job.priority end
local function line_of(job) return rank_of(job) .. '|' .. job.model .. '|' .. job.unfit end
local function lane_of(line, account) return K.lane .. line .. '|' .. account end

local line_names -- read once, and again after a line has opened or closed

-- The lines with jobs in a pool, or in all, highest priority first.
local function lines_in(pool)
  local lines = {}
  line_names = line_names or call('ZREVRANGE', K.lines, 0, -1)
  for _, name in ipairs(line_names) do
    local its_pool, priority, model, unfit = string.match(name, '^(.-)|(.-)|(.-)|(.*)$')
    if not pool or its_pool == pool then
      lines[#lines + 1] = { name = name, pool = its_pool, priority = tonumber(priority), model = model, unfit = unfit }
    end
  end
  return lines
end

-- Where a newcomer starts: no lower than the last account served or the lowest that waits.
local function entry_counter(pool, priority)
  local counter = tonumber(call('HGET', K.pool .. pool, 'floor|' .. priority)) or 0
  local lowest
  for _, line in ipairs(lines_in(pool)) do
    if line.priority == priority then
      local first = tonumber(call('ZRANGE', K.line .. line.name, 0, 0, 'WITHSCORES')[2])
      lowest = math.min(lowest or first, first)
    end
  end
  return math.max(counter, lowest or 0)
end

-- Batch jobs are bounded by whoever feeds them, and take no room in the queue.
local function count_waiting(job, step)
  if job.batch then return end
  call('HINCRBY', K.load .. job.account, 'waiting', step)
  call('HINCRBY', K.pool .. job.pool, 'waiting', step)
  local depth = call('HINCRBY', K.load .. job.account, 'depth|' .. job.pool, step)
  if depth > 0 then
    call('ZADD', K.depth .. job.pool, depth / job.weight, job.account)
  else
    call('ZREM', K.depth .. job.pool, job.account)
  end
end

-- The account's counter as it starts to wait or run: being idle earns no credit. And whether it moved.
local function lift(job)
  local rank, load = rank_of(job), K.load .. job.account
  local row = call('HMGET', load, 'counter|' .. rank, 'queued|' .. rank)
  local counter = tonumber(row[1]) or 0
  if (tonumber(row[2]) or 0) == 0 then
    local entry = entry_counter(job.pool, job.priority)
    if counter <= entry then
      -- A hair above the newcomer before, so that newcomers are served in order of arrival.
      counter = entry + 0.001
      call('HSET', K.pool .. job.pool, 'floor|' .. job.priority, counter)
      call('HSET', load, 'counter|' .. rank, counter)
      return counter, true
    end
  end
  return counter
end

local function enqueue(job)
  local line, counter = line_of(job), lift(job)
  call('HINCRBY', K.load .. job.account, 'queued|' .. rank_of(job), 1)
  if call('ZADD', K.lines, job.priority, line) == 1 then line_names = nil end
  call('ZADD', K.line .. line, counter, job.account)
  call('ZADD', lane_of(line, job.account), job.arrival, job.id)
  call('ZADD', K.waiting, job.deadline or '+inf', job.id)
  count_waiting(job, 1)
  job.state = 'waiting'
  save_job(job)
end

local function dequeue(job)
  local line = line_of(job)
  local lane = lane_of(line, job.account)
  call('HINCRBY', K.load .. job.account, 'queued|' .. rank_of(job), -1)
  call('ZREM', lane, job.id)
  call('ZREM', K.waiting, job.id)
  count_waiting(job, -1)
  if call('EXISTS', lane) == 0 then
    call('ZREM', K.line .. line, job.account)
    if call('EXISTS', K.line .. line) == 0 then
      call('ZREM', K.lines, line)
      call('HDEL', K.outages, line)
      line_names = nil
    end
  end
end

local function charge(job, cost)
  local counter = call('HINCRBYFLOAT', K.load .. job.account, 'counter|' .. rank_of(job), cost / job.weight)
  for _, line in ipairs(lines_in(job.pool)) do
    if line.priority == job.priority then call('ZADD', K.line .. line.name, 'XX', counter, job.account) end
  end
end

local function may_run(account)
  local row = call('HMGET', K.load .. account, 'running', 'max_running')
  local most = tonumber(row[2]) or 0
  return most == 0 or (tonumber(row[1]) or 0) < most
end

local function count_job(job, step)
  local load = K.load .. job.account
  local jobs = call('HINCRBY', load, 'jobs', step)
  if jobs == 0 then call('PEXPIRE', load, IDLE) elseif jobs == step then call('PERSIST', load) end
end
