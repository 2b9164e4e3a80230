-- Accounting: which jobs are waiting.
-- A pool is the models that share backends. A queue has the jobs of one pool and priority that the same backends
-- can run, whatever their model. It is a tree (shares.lua): each share has a sorted set of those of its children that
-- wait, by their token counters, and each user has one of jobs, by arrival.
local jobs = require('scheduler.jobs')
local shares = require('scheduler.shares')
local call = redis.call
local queues = {}
local open -- the queues that have jobs; read once, and again after one has opened or closed

-- Paused jobs have queues of their own. A job that version 0.1.0 left behind has no route, but its model's name.
function queues.name_of(job)
  local name = shares.level_of(job) .. '|' .. (job.route or job.model) .. '|' .. job.unfit
  return job.state == 'paused' and name .. '|paused' or name
end

-- The key of what waits below a share in a queue.
function queues.key_of(name, share) return K.queue .. name .. share.path end

-- The key of all of one account's jobs in a queue, by arrival.
function queues.account_key(name, account) return K.account_queue .. name .. '|' .. account end

-- The queues that have jobs in a pool, or in any pool if it is nil, highest priority first.
function queues.in_pool(pool)
  if not open then
    open = {}
    for i, name in ipairs(call('ZREVRANGE', K.queues, 0, -1)) do
      local its_pool, priority, route, unfit, rest = string.match(name, '^(.-)|(.-)|(.-)|([^|]*)(.*)$')
      open[i] = {
        name = name, pool = its_pool, priority = tonumber(priority), route = route, unfit = unfit, paused = rest ~= '',
      }
    end
  end
  local found = {}
  for _, queue in ipairs(open) do
    if not pool or queue.pool == pool then found[#found + 1] = queue end
  end
  return found
end

-- How many of the waiting jobs are paused.
function queues.count_paused()
  local by_pool, count = {}, 0
  for _, queue in ipairs(queues.in_pool(nil)) do
    if queue.paused then by_pool[queue.pool] = tonumber(call('HGET', K.pool .. queue.pool, 'paused')) end
  end
  for _, paused in pairs(by_pool) do count = count + paused end
  return count
end

-- Counts against max_waiting and max_queue. Paused jobs do not, nor batch jobs, whose feeder keeps them few.
local function count_waiting(job, step)
  if job.state == 'paused' then call('HINCRBY', K.pool .. job.pool, 'paused', step) end
  if job.batch or job.state == 'paused' then return end
  call('HINCRBY', K.account_load .. job.account, 'waiting', step)
  call('HINCRBY', K.pool .. job.pool, 'waiting', step)
  local depth = call('HINCRBY', K.account_load .. job.account, 'depth|' .. job.pool, step)
  if depth > 0 then
    call('ZADD', K.depth .. job.pool, depth / job.weight, job.account)
  else
    call('ZREM', K.depth .. job.pool, job.account)
  end
end

function queues.add(job)
  local name, own = queues.name_of(job), shares.of(job)
  if call('ZADD', K.queues, job.priority, name) == 1 then open = nil end
  for _, share in ipairs(own) do
    shares.set(share, 'queued', share.queued + 1)
    call('ZADD', queues.key_of(name, share.parent), share.counter, share.member)
  end
  call('ZADD', queues.key_of(name, own[#own]), job.arrival, job.id)
  call('ZADD', queues.account_key(name, job.account), job.arrival, job.id)
  call('ZADD', K.waiting, job.state == 'waiting' and job.deadline or '+inf', job.id)
  count_waiting(job, 1)
end

function queues.remove(job)
  local name, own = queues.name_of(job), shares.of(job)
  for _, share in ipairs(own) do shares.set(share, 'queued', math.max(0, share.queued - 1)) end
  call('ZREM', queues.account_key(name, job.account), job.id)
  call('ZREM', K.waiting, job.id)
  count_waiting(job, -1)
  local share, member = own[#own], job.id
  while share do
    local key = queues.key_of(name, share)
    call('ZREM', key, member)
    if call('EXISTS', key) == 1 then return end
    share, member = share.parent, share.member
  end
  call('ZREM', K.queues, name)
  call('HDEL', K.outages, name)
  open = nil
end

-- Moves one of the job's shares to the place of its new token counter, in every queue that goes by that counter.
function queues.reorder(job, share)
  for _, queue in ipairs(share.queued > 0 and queues.in_pool(job.pool) or {}) do
    if queue.priority == job.priority then
      call('ZADD', queues.key_of(queue.name, share.parent), 'XX', share.counter, share.member)
    end
  end
end

local function add_heads(heads, name, share, most, accepts)
  local key = queues.key_of(name, share)
  if share.kind == 'user' then
    local id = call('ZRANGE', key, 0, 0)[1]
    local job = id and jobs.load(id)
    if job and (not accepts or accepts(job)) then heads[#heads + 1] = job end
    return
  end
  local before, from = #heads, 0
  repeat
    local page = call('ZRANGE', key, from, from + most - 1)
    for _, member in ipairs(page) do
      add_heads(heads, name, shares.child(share, member), math.ceil(most / #page), accepts)
    end
    from = from + most
  -- What stops one job of an account stops its other users' too, so those are not gone through.
  until #heads > before or #page < most or share.kind == 'account'
end

-- About `most` of a queue's jobs, in fair order: the first job of each of the users who are next.
-- Those that `accepts(job)` turns down are skipped. The cost does not grow with the number that wait.
function queues.heads(queue, most, accepts)
  local heads = {}
  add_heads(heads, queue.name, shares.top(queue), most, accepts)
  return heads
end

-- The ids of the first `most` jobs of a user, who is named by one of them.
function queues.first_of_user(job, most)
  local own = shares.of(job)
  return call('ZRANGE', queues.key_of(queues.name_of(job), own[#own]), 0, most - 1)
end

local function add_ids(ids, name, share, most)
  for _, member in ipairs(call('ZRANGE', queues.key_of(name, share), 0, most - #ids - 1)) do
    if share.kind == 'user' then ids[#ids + 1] = member else add_ids(ids, name, shares.child(share, member), most) end
    if #ids == most then return end
  end
end

-- The ids of up to `most` of a queue's jobs, one user's after another's.
function queues.ids(queue, most)
  local ids = {}
  if most > 0 then add_ids(ids, queue.name, shares.top(queue), most) end
  return ids
end

return queues
