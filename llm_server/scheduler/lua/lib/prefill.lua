-- Accounting: how many prompt tokens each backend has yet to read, and how fast it is when it has none.
-- Kept for the jobs that the prefix index covers. The speeds of job_stats include waits inside the engine, so a backend
-- that has just been crowded looks slow there, and would be shunned while it stands idle.
local now = require('store.clock').now
local job_stats = require('scheduler.job_stats')
local call = redis.call
local prefill = {}
local FEWEST_WRITTEN = 4 -- tokens, for a reply to tell the speed of writing

function prefill.backlog(backend)
  local tokens = 0
  for _, unread in ipairs(call('HVALS', K.prefill .. backend)) do tokens = tokens + unread end
  return tokens
end

-- The job has been leased a slot, where it has to read so many tokens.
function prefill.add(job, unread)
  job.backlog = prefill.backlog(job.backend)
  call('HSET', K.prefill .. job.backend, job.id, math.ceil(unread))
  call('HSET', K.job .. job.id, 'prefill_on', job.backend)
end

-- The job has written its first token, or has given its slot back. `backend` is its hash's `prefill_on`.
function prefill.remove(id, backend)
  call('HDEL', K.prefill .. backend, id)
  call('HDEL', K.job .. id, 'prefill_on')
end

local function measured(backend)
  local row = call('HMGET', K.backend .. backend, 'read_ms', 'write_ms')
  return tonumber(row[1]), tonumber(row[2])
end

-- The milliseconds to read a token, and to write one. Each is nil until it has been measured here or in job_stats.
function prefill.ms_per_token(backend)
  local read_ms, write_ms = measured(backend)
  if read_ms and write_ms then return read_ms, write_ms end
  local rough_read_ms, rough_write_ms = job_stats.ms_per_token(backend)
  return read_ms or rough_read_ms, write_ms or rough_write_ms
end

-- Learns from a job that has run to its end without a pause. `unread` is false if it is unknown, or too few to time.
function prefill.learn(job, outcome, unread)
  local read_ms, write_ms = measured(job.backend)
  if unread then
    local seen = math.max(1, outcome.first) / (unread + (job.backlog or 0))
    call('HSET', K.backend .. job.backend, 'read_ms', read_ms and read_ms + 0.2 * (seen - read_ms) or seen)
  end
  if outcome.completion >= FEWEST_WRITTEN then
    -- Others' prompts slow a reply down. This falls fast and rises slowly, so it follows the undisturbed ones.
    local seen = math.max(1, now - job.started - outcome.first) / (outcome.completion - 1)
    local old = write_ms or seen
    call('HSET', K.backend .. job.backend, 'write_ms', seen < old and (old + seen) / 2 or math.min(seen, old * 1.05))
  end
end

return prefill
