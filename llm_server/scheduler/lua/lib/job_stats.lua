-- What jobs have lately taken, as moving averages for each account, pool and backend.
local now = require('store.clock').now
local call = redis.call
local job_stats = {}
local LONG_MS = 10000 -- a job that takes less is short
local GUESS = { ms = 1000, cost = 300, output = 100, guessed = true }

local function stored(key, pool)
  local row = call('HMGET', key, 'ms|' .. pool, 'cost|' .. pool, 'output|' .. pool)
  return row[1] and { ms = tonumber(row[1]), cost = tonumber(row[2]), output = tonumber(row[3]) }
end

-- The milliseconds, cost and output tokens of the account's typical job. `guessed` is set until one has been seen.
function job_stats.typical(account, pool)
  return stored(K.account_load .. account, pool) or stored(K.pool .. pool, pool) or GUESS
end

local function blend(key, pool, seen, weight)
  local old = stored(key, pool) or seen
  call('HSET', key,
    'ms|' .. pool, old.ms + weight * (seen.ms - old.ms),
    'cost|' .. pool, old.cost + weight * (seen.cost - old.cost),
    'output|' .. pool, old.output + weight * (seen.output - old.output))
end

-- Learns from a job that has just ended well.
function job_stats.record(job, cost, output_tokens)
  local seen = { ms = (job.ran_ms or 0) + now - job.started, cost = cost, output = output_tokens }
  blend(K.account_load .. job.account, job.pool, seen, 0.2)
  blend(K.pool .. job.pool, job.pool, seen, 0.1)
  if seen.ms < LONG_MS and not job.batch then
    call('HSET', K.pool .. job.pool, 'short_at', now, 'short_by', job.account)
  end
end

-- When the pool's last short job ended, and whose it was.
function job_stats.last_short_job(pool) return unpack(call('HMGET', K.pool .. pool, 'short_at', 'short_by')) end

-- Whether the job is likely to be long: its account's jobs have been, or its account runs jobs while one overruns.
function job_stats.runs_long(job)
  local own = stored(K.account_load .. job.account, job.pool)
  if own and own.ms >= LONG_MS then return true end
  local running = tonumber(call('HGET', K.account_load .. job.account, 'running')) or 0
  return running > 0 and call('ZCOUNT', K.expected_ends .. job.pool, '-inf', now - LONG_MS) > 0
end

-- An estimate cannot see the requests that will arrive and go first. So each account learns the factor by which
-- its estimated waits have been off.
function job_stats.wait_correction(account, pool)
  return math.exp(tonumber(call('HGET', K.account_load .. account, 'error|' .. pool)) or 0)
end

-- Learns from a job whose wait, estimated as `job.forecast`, has just ended.
function job_stats.record_wait(job)
  local seen = math.log(math.min(4, math.max(0.25, (now - job.created) / job.forecast)))
  local old = math.log(job_stats.wait_correction(job.account, job.pool))
  call('HSET', K.account_load .. job.account, 'error|' .. job.pool, old + 0.15 * (seen - old))
end

-- The milliseconds that the backend takes to read a token, and to write one. Each is nil until it has been measured.
-- They come from the ledger: see Speed in usage/tally.py.
function job_stats.ms_per_token(backend)
  local stored_speed = call('HGET', K.speeds, backend)
  if not stored_speed then return nil end
  local read_tokens, read_ms, written_tokens, written_ms = unpack(cjson.decode(stored_speed))
  return read_tokens > 0 and read_ms / read_tokens or nil, written_tokens > 0 and written_ms / written_tokens or nil
end

-- The longest that the backend has been silent in a job that ended well, as an engine is while it loads a model or
-- hides its thinking. It halves with each hour.
function job_stats.longest_silence(backend)
  local ms, at = unpack(call('HMGET', K.backend .. backend, 'silence', 'silence_at'))
  return ms and ms * 0.5 ^ ((now - at) / 3600000) or 0
end

-- `ms` is nil if the job had no silence worth noting.
function job_stats.record_silence(backend, ms)
  if ms and ms > job_stats.longest_silence(backend) then
    call('HSET', K.backend .. backend, 'silence', ms, 'silence_at', now)
  end
end

return job_stats
