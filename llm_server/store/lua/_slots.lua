-- Slots, their leases, and the prefixes that they hold.
--include lanes
--include pace
local SCAN = 64 -- how many of a backend's free slots are searched for a prefix
local WORTH = 256 -- the fewest reused tokens that are worth bending fair order or evicting for

-- The backends of a line's (or a job's) model that are up and fit for it.
local function backends_for(line)
  local backends = {}
  for id in string.gmatch(call('HGET', K.routes, line.model) or '', '%w+') do
    if not string.find(line.unfit, id, 1, true) then
      local row = call('HMGET', K.backend .. id, 'up_until', 'drained')
      if (tonumber(row[1]) or 0) > now and not row[2] then backends[#backends + 1] = id end
    end
  end
  return backends
end

-- The backends' free slots. A hold is "scope tokens digest digest ...".
-- For a `short` prompt only the few that were freed last are worth a look.
local function free_slots(backends, short)
  local slots = {}
  for _, backend in ipairs(backends) do
    local oldest = call('ZRANGE', K.free .. backend, 0, 0, 'WITHSCORES')
    if oldest[1] then
      local free = call('ZRANGE', K.free .. backend, short and -8 or -SCAN, -1)
      free[1] = oldest[1]
      local busy = #backends > 1 and call('HLEN', K.busy .. backend) or 0
      local load = busy > 0 and busy / (busy + call('ZCARD', K.free .. backend)) or 0
      for i, hold in ipairs(call('HMGET', K.holds .. backend, unpack(free))) do
        slots[#slots + 1] = {
          backend = backend, number = free[i], load = load, since = i == 1 and tonumber(oldest[2]) or math.huge,
          hold = hold or '', held = hold and tonumber(string.match(hold, '^%w+ (%d+)')) or 0,
        }
      end
    end
  end
  return slots
end

-- The slot that holds the most of a job's prefixes ("digest:tokens ...", longest first), and how much.
-- A short match is not worth evicting a long prompt for. Failing a match, it is the slot that has been
-- idle longest on the least loaded backend.
local function best_slot(job, slots)
  local best
  for digest, tokens in string.gmatch(job.prefixes, '(%w+):(%d+)') do
    tokens = tonumber(tokens)
    for _, slot in ipairs(slots) do
      if (tokens >= WORTH or tokens * 2 >= slot.held) and string.find(slot.hold, digest, 1, true) then
        if not best or slot.load < best.load or (slot.load == best.load and slot.held < best.held) then best = slot end
      end
    end
    if best then return best, tokens end
  end
  for _, slot in ipairs(slots) do
    if not best or slot.load < best.load or (slot.load == best.load and slot.since < best.since) then best = slot end
  end
  return best, 0
end

-- Lease a slot to a job and hand the job to its backend's RQ queue. The charge is settled at the end.
local function occupy(job, slot, gain)
  local ms, _, output = pace(job.account, job.pool)
  job.state, job.backend, job.slot, job.started = 'leased', slot.backend, slot.number, now
  job.charged = math.max(1, job.prompt - gain) + 2 * math.min(job.output, output)
  charge(job, job.charged)
  call('HINCRBY', K.load .. job.account, 'running', 1)
  call('ZREM', K.free .. slot.backend, slot.number)
  call('HSET', K.busy .. slot.backend, slot.number, job.id)
  call('ZADD', K.leases, now + LEASE, job.id)
  call('ZADD', K.ends .. job.pool, now + ms, job.id)
  if job.embeds then
    call('HINCRBY', K.backend .. slot.backend, 'embedding', 1)
    call('DEL', K.holds .. slot.backend)
  end
  call('RPUSH', K.queue .. slot.backend, job.id)
  call('RPUSH', K.bell .. slot.backend, 1)
  call('HSET', K.job .. job.id, 'job', cjson.encode(job), 'slot', job.slot)
end

-- hold: what the slot holds now, '' if that is unknown, nil if the job never touched it.
local function vacate(job, cost, hold)
  local backend = job.backend
  charge(job, cost - job.charged)
  call('HINCRBY', K.load .. job.account, 'running', -1)
  call('ZREM', K.leases, job.id)
  call('ZREM', K.ends .. job.pool, job.id)
  call('HDEL', K.busy .. backend, job.slot)
  if job.state == 'leased' then
    call('LREM', K.queue .. backend, 1, job.id)
    call('LPOP', K.bell .. backend)
  end
  -- llama.cpp puts an embedding in whichever slot is idle, so nothing is known of slots that overlapped one.
  if job.embeds then
    call('HINCRBY', K.backend .. backend, 'embedding', -1)
    call('HSET', K.backend .. backend, 'embedded_at', now)
  end
  local row = call('HMGET', K.backend .. backend, 'slots', 'embedding', 'embedded_at')
  if tonumber(job.slot) < (tonumber(row[1]) or 0) then
    call('ZADD', K.free .. backend, now + clock[2] % 1000 / 1000, job.slot)
    local known = (tonumber(row[2]) or 0) == 0 and (tonumber(row[3]) or 0) < job.started
    if hold then call('HSET', K.holds .. backend, job.slot, known and hold or '') end
  end
end
