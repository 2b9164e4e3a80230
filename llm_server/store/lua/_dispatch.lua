-- Who runs next: the lowest counter in the highest priority, or, within a slack of that, a job whose
-- prefix a free slot holds (Cao et al. 2025). The cost does not grow with the queue.
--include slots
local ACCOUNTS, JOBS = 8, 4 -- how far to look for a better prefix: accounts, and jobs of each
local PASSES = 3 -- how often one job can be passed over for a prefix

-- The first accounts of a line that may run. Those skipped each hold a slot, so they are few.
local function add_contenders(contenders, line, slots)
  local found, from = 0, 0
  repeat
    local page = call('ZRANGE', K.line .. line.name, from, from + ACCOUNTS - 1, 'WITHSCORES')
    for i = 1, #page, 2 do
      if may_run(page[i]) then
        found = found + 1
        contenders[#contenders + 1] = { lane = lane_of(line.name, page[i]), counter = tonumber(page[i + 1]), slots = slots }
      end
    end
    from = from + ACCOUNTS
  until found > 0 or #page < 2 * ACCOUNTS
end

local function contenders_in(pool)
  local contenders, priority = {}, nil
  for _, line in ipairs(lines_in(pool)) do
    if #contenders > 0 and line.priority < priority then break end
    local slots = free_slots(backends_for(line))
    if #slots > 0 then add_contenders(contenders, line, slots) end
    priority = line.priority
  end
  for _, contender in ipairs(contenders) do
    contender.arrival = tonumber(call('ZRANGE', contender.lane, 0, 0, 'WITHSCORES')[2])
  end
  table.sort(contenders, function(a, b)
    return a.counter < b.counter or (a.counter == b.counter and a.arrival < b.arrival)
  end)
  return contenders
end

local function holds_much(slots)
  for _, slot in ipairs(slots) do
    if slot.held >= WORTH then return true end
  end
end

local function choose(contenders)
  local first = contenders[1]
  local fair = load_job(call('ZRANGE', first.lane, 0, 0)[1])
  local job, slot, gain = fair, best_slot(fair, first.slots)
  if fair.slack == 0 or (fair.passed or 0) >= PASSES then return job, slot, gain end
  for _, contender in ipairs(contenders) do
    if contender.counter > first.counter + fair.slack then break end
    if holds_much(contender.slots) then
      for _, id in ipairs(call('ZRANGE', contender.lane, 0, JOBS - 1)) do
        local other = load_job(id)
        local its_slot, its_gain = best_slot(other, contender.slots)
        if its_gain >= gain + WORTH then job, slot, gain = other, its_slot, its_gain end
      end
    end
  end
  if job.id ~= fair.id then
    fair.passed = (fair.passed or 0) + 1
    save_job(fair)
  end
  return job, slot, gain
end

local function raise_floor(job, counter)
  local field = 'floor|' .. job.priority
  if counter > (tonumber(call('HGET', K.pool .. job.pool, field)) or 0) then
    call('HSET', K.pool .. job.pool, field, counter)
  end
end

local function dispatch(pool)
  while true do
    local contenders = contenders_in(pool)
    if #contenders == 0 then return end
    local job, slot, gain = choose(contenders)
    raise_floor(job, contenders[1].counter)
    if job.forecast then learn_wait(job) end
    job.forecast = nil
    dequeue(job)
    occupy(job, slot, gain)
  end
end

local function dispatch_all(except)
  local done = { [except or ''] = true }
  for _, line in ipairs(lines_in(nil)) do
    if not done[line.pool] then dispatch(line.pool) end
    done[line.pool] = true
  end
end

-- A job has given up its slot. If its account has a max_running, the other pools get the first turn at it.
local function dispatch_after(job)
  if job.max_running > 0 then dispatch_all(job.pool) end
  dispatch(job.pool)
end
