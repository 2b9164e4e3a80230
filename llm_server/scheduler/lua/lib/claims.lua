-- Policy: which models are wanted, and in what order they get room. Nothing here changes anything.
-- A claim is a table of:
--   targets    the residents, on different devices, any one of which would do
--   job        the job that would be served first; none if the operator wants the model
--   replica    true if the model is loaded already, and only has too few slots
local now = require('store.clock').now
local account_load = require('scheduler.account_load')
local backends = require('scheduler.backends')
local fairness = require('scheduler.fairness')
local job_stats = require('scheduler.job_stats')
local jobs = require('scheduler.jobs')
local queues = require('scheduler.queues')
local residents = require('scheduler.residents')
local shares = require('scheduler.shares')
local call = redis.call
local claims = {}

local STARVED_LOADS = 30 -- after waiting for so many load times, a claim counts whatever its account has had
local running = {} -- by resident, read once in each script

function claims.running_on(resident)
  if not running[resident.id] then
    running[resident.id] = {}
    for _, id in ipairs(call('HVALS', K.busy .. resident.id)) do
      table.insert(running[resident.id], jobs.load(id) or nil)
    end
  end
  return running[resident.id]
end

-- An account at its max_running still claims if it runs on a device, since that may be the very model in the way.
local function may_claim(job)
  if account_load.may_run(job.account) then return true end
  for _, resident in ipairs(residents.all()) do
    for _, other in ipairs(resident.phase == 'loaded' and claims.running_on(resident) or {}) do
      if other.account == job.account then return true end
    end
  end
  return false
end

-- The tokens that one slot could have served in `ms`.
function claims.slot_cost(job, ms)
  local typical = job_stats.typical('', job.pool)
  return ms * typical.cost / math.max(typical.ms, 1)
end

-- What a load costs the account that causes it: the tokens that the model could have served meanwhile.
function claims.load_cost(resident, job)
  local slots = tonumber(call('HGET', K.backend .. resident.id, 'slots')) or 1
  return slots * claims.slot_cost(job, residents.load_ms(resident))
end

-- Stands for a job's team, or else its account. It is a digest, since it outlasts a deleted account.
function claims.party_of(job) return string.sub(redis.sha1hex(shares.of(job)[1].member), 1, 12) end

function claims.is_starved(target)
  return now - (target.wanted_at or now) >= STARVED_LOADS * residents.load_ms(target)
end

-- Whether `job` is more than `margin` tokens behind `other` in fair order. Only jobs of one level compare.
function claims.is_behind(job, other, margin)
  if shares.level_of(job) ~= shares.level_of(other) then return false end
  local mine, theirs = shares.rivals(shares.of(job), shares.of(other))
  return mine ~= nil and fairness.settled(mine) > fairness.settled(theirs) + margin / mine.weight
end

local function claim_of(queue)
  local targets = {}
  for _, resident in ipairs(residents.fit_for(queue)) do
    local state = backends.state(resident.id)
    if state == 'loading' then return nil end
    if state == 'unloaded' and not resident.retired then targets[#targets + 1] = resident end
  end
  local replica = #backends.usable_for(queue) > 0
  local job = targets[1] and queues.heads(queue, 1, may_claim)[1]
  if not job or (replica and not account_load.may_run(job.account)) then return nil end
  return { targets = targets, job = job, replica = replica }
end

-- When the job's party last kept a model busy until it was closed.
function claims.last_turn_of(job)
  local party, last = claims.party_of(job), 0
  for _, resident in ipairs(residents.all()) do
    if string.find(resident.turn_of or '', party, 1, true) then last = math.max(last, resident.turn_ended_at) end
  end
  return last
end

-- The same, or now if a model that was loaded for that party is in use.
local function latest_turn_of(job)
  local party = claims.party_of(job)
  for _, resident in ipairs(residents.all()) do
    local is_theirs = resident.phase == 'loaded' and resident.loaded_for == party
    if is_theirs and now - residents.last_used(resident) < residents.linger_ms(resident) then return now end
  end
  return claims.last_turn_of(job)
end

-- Lower goes first. Parties take turns, and the models of each, but one that is more than a load ahead goes last.
local function rank_of(claim, all)
  local job, target, left_at, indebted = claim.job, claim.targets[1], 0, false
  if not job then return { 0, 0, 0, 0, 0, 0, target.order } end
  for _, each in ipairs(claim.targets) do left_at = math.max(left_at, each.left_at or 0) end
  local margin, is_starved = claims.load_cost(target, job), claims.is_starved(target)
  for _, other in ipairs(is_starved and {} or all) do
    indebted = indebted or (other.job and not other.replica and claims.is_behind(job, other.job, margin))
  end
  local kind, last_turn = claim.replica and 2 or 1, is_starved and 0 or latest_turn_of(job)
  return { kind, -job.priority, indebted and 1 or 0, last_turn, left_at, tonumber(job.arrival), target.order }
end

function claims.in_order()
  local all = {}
  for _, resident in ipairs(residents.all()) do
    if residents.is_insisted_on(resident) and backends.state(resident.id) == 'unloaded' then
      all[#all + 1] = { targets = { resident } }
    end
  end
  for _, queue in ipairs(queues.in_pool(nil)) do all[#all + 1] = claim_of(queue) end
  for _, claim in ipairs(all) do claim.rank = rank_of(claim, all) end
  table.sort(all, function(a, b)
    for i, mine in ipairs(a.rank) do
      if mine ~= b.rank[i] then return mine < b.rank[i] end
    end
    return false
  end)
  return all
end

-- The first job that may run of each queue that a resident serves.
function claims.waiting_for(resident)
  local found = {}
  for _, queue in ipairs(queues.in_pool(nil)) do
    if string.find(queue.route, resident.id, 1, true) and not string.find(queue.unfit, resident.id, 1, true) then
      found[#found + 1] = queues.heads(queue, 1, may_claim)[1]
    end
  end
  return found
end

return claims
