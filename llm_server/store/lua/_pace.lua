-- What jobs have lately taken, for each account and for its pool as a whole.
--include base
local MEASURES = { 'ms', 'cost', 'output' }
local GUESS = { 1000, 300, 100 }

local function pace_in(key, pool)
  local row = call('HMGET', key, 'ms|' .. pool, 'cost|' .. pool, 'output|' .. pool)
  return row[1] and { tonumber(row[1]), tonumber(row[2]), tonumber(row[3]) }
end

-- Milliseconds, charged tokens and output tokens of a typical job, and whether any has been seen.
local function pace(account, pool)
  local known = pace_in(K.load .. account, pool) or pace_in(K.pool .. pool, pool)
  local row = known or GUESS
  return row[1], math.max(row[2], 1), row[3], known and true
end

local function learn_pace(job, seen)
  for key, weight in pairs({ [K.load .. job.account] = 0.2, [K.pool .. job.pool] = 0.1 }) do
    local old, fields = pace_in(key, job.pool) or seen, {}
    for i, measure in ipairs(MEASURES) do
      fields[2 * i - 1], fields[2 * i] = measure .. '|' .. job.pool, old[i] + weight * (seen[i] - old[i])
    end
    call('HSET', key, unpack(fields))
  end
end

-- A forecast cannot see the requests that will arrive and go first, so each account learns by how
-- much its forecasts have been off.
local function forecast_error(account, pool)
  return math.exp(tonumber(call('HGET', K.load .. account, 'error|' .. pool)) or 0)
end

local function learn_wait(job)
  local seen = math.log(math.min(4, math.max(0.25, (now - job.created) / job.forecast)))
  local old = math.log(forecast_error(job.account, job.pool))
  call('HSET', K.load .. job.account, 'error|' .. job.pool, old + 0.15 * (seen - old))
end
