-- How many jobs will start before a waiting one under fair order, and how long that will take.
--include slots
local SAMPLE = 16 -- accounts looked at in a line; the rest are taken to be like them

-- The jobs of other accounts that start before `counter` is reached, and their milliseconds.
local function others_ahead(line, job, counter)
  local higher = line.priority > job.priority
  local bound = higher and '+inf' or counter
  local sample = call('ZRANGEBYSCORE', K.line .. line.name, '-inf', bound, 'WITHSCORES', 'LIMIT', 0, SAMPLE)
  local jobs, work = 0, 0
  for i = 1, #sample, 2 do
    local account = sample[i]
    if account ~= job.account or line.name ~= line_of(job) then
      local ms, cost = pace(account, job.pool)
      local count = call('ZCARD', lane_of(line.name, account))
      if not higher then
        local weight = tonumber(call('HGET', K.load .. account, 'weight'))
        count = math.min(count, math.floor((counter - sample[i + 1]) * weight / cost) + 1)
      end
      jobs, work = jobs + count, work + count * ms
    end
  end
  local scale = #sample < 2 * SAMPLE and 1 or call('ZCOUNT', K.line .. line.name, '-inf', bound) / SAMPLE
  return math.floor(jobs * scale), work * scale
end

-- Returns the jobs ahead, the wait in milliseconds, and that wait before the learnt correction,
-- unless it is a guess. A job that is in no lane stands for a newcomer's.
local function forecast(job)
  local line, load = line_of(job), K.load .. job.account
  local ms, cost, _, known = pace(job.account, job.pool)
  local own = call('ZRANK', lane_of(line, job.account), job.id) or 0
  local counter = tonumber(call('ZSCORE', K.line .. line, job.account)) or entry_counter(job.pool, job.priority)
  local ahead, work = own, own * ms
  for _, other in ipairs(lines_in(job.pool)) do
    if other.priority >= job.priority then
      local jobs, its_work = others_ahead(other, job, counter + own * cost / job.weight)
      ahead, work = ahead + jobs, work + its_work
    end
  end

  -- Those ahead take the slots in turn, as the running jobs end.
  local slots, wait = call('ZCARD', K.ends .. job.pool), 0
  if slots > 0 then
    local turn, typical = ahead % slots, ahead > 0 and work / ahead or ms
    local ends = call('ZRANGE', K.ends .. job.pool, turn, turn, 'WITHSCORES')[2]
    wait = math.max(ends - now, typical * (turn + 1) / (4 * slots)) + math.floor(ahead / slots) * typical
  end
  local row = call('HMGET', load, 'running', 'max_running')
  local running, most = tonumber(row[1]) or 0, tonumber(row[2]) or 0
  if most > 0 and running + own >= most then wait = math.max(wait, (running + own - most + 0.5) * ms / most) end
  return ahead, math.ceil(wait * forecast_error(job.account, job.pool)), known and wait > 0 and wait or nil
end
