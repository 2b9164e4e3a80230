-- Rate limits. A limit of 0 is no limit.
--
-- A limit for each minute is a leaky bucket: use is a debt that drains at the limit's rate. An account's hash has:
--   requests, tokens    each debt, with when it was that large (`_at`) and the limit that it drains at (`_rate`)
--   tokens_since        when the debt of tokens was last nothing
--   tokens_decay        how far that debt has drained since then; see `shrink`
--   day, used           the tokens used on that UTC day, counted under any tier
--   expires             when none of this matters any more
-- Version 0.1.0 stored no rate. Such a debt drains at the present limit.
local now = require('store.clock').now
local budgets = require('accounts.budgets')
local call = redis.call
local limits = {}
local MINUTE, DAY = 60000, 86400000
local today = math.floor(now / DAY)

local function bucket_of(debt, at, rate, since, decay)
  return {
    debt = tonumber(debt) or 0, at = tonumber(at) or now, rate = tonumber(rate),
    since = tonumber(since) or 0, decay = tonumber(decay) or 0,
  }
end

-- What the account has used. The other functions take this, and keep it in step with Redis.
function limits.load(account)
  local key = K.limits .. account
  local row = call('HMGET', key, 'requests', 'requests_at', 'requests_rate',
    'tokens', 'tokens_at', 'tokens_rate', 'tokens_since', 'tokens_decay', 'day', 'used', 'expires')
  return {
    key = key, requests = bucket_of(unpack(row, 1, 3)), tokens = bucket_of(unpack(row, 4, 8)),
    today = tonumber(row[9]) == today and tonumber(row[10]) or 0, expires = tonumber(row[11]) or 0,
  }
end

local function keep_until(used, time)
  if time <= used.expires then return end
  used.expires = math.ceil(time) + MINUTE -- with time to spare, so that few requests need this
  call('HSET', used.key, 'expires', used.expires)
  call('PEXPIREAT', used.key, used.expires)
end

local function save(used, kind)
  local bucket = used[kind]
  if kind == 'requests' then
    call('HSET', used.key, 'requests', bucket.debt, 'requests_at', now, 'requests_rate', bucket.rate)
  else
    call('HSET', used.key, 'tokens', bucket.debt, 'tokens_at', now, 'tokens_rate', bucket.rate,
      'tokens_since', bucket.since, 'tokens_decay', bucket.decay)
  end
  keep_until(used, now + bucket.debt * MINUTE / bucket.rate)
end

-- Lowers a debt, and each job's part of it in the same proportion. `decay` adds up the logarithms of those
-- proportions, so what a job still holds follows from the decay at its admission, with no list of jobs.
local function shrink(bucket, debt)
  if debt > 0 then
    bucket.decay = bucket.decay + math.log(bucket.debt / debt)
  else
    bucket.since, bucket.decay = now, 0
  end
  bucket.debt = debt
end

local function still_held(bucket, job)
  if job.created < bucket.since then return 0 end
  return math.min(bucket.debt, job.reserved * math.exp((job.decay or 0) - bucket.decay))
end

local function drain(bucket, limit)
  bucket.rate = bucket.rate or limit
  shrink(bucket, math.max(0, bucket.debt - math.max(0, now - bucket.at) * bucket.rate / MINUTE))
  bucket.at = now
end

-- The debt of `kind`, 'requests' or 'tokens', under the account's present limit.
-- A new limit applies from now, and takes over no more debt than it drains in a minute.
function limits.debt(used, kind, limit)
  if limit == 0 then return 0 end
  local bucket = used[kind]
  drain(bucket, limit)
  if bucket.rate ~= limit then
    bucket.rate = limit
    shrink(bucket, math.min(bucket.debt, limit))
    save(used, kind)
  end
  return bucket.debt
end

local function add_debt(used, kind, limit, amount)
  if limit == 0 then return end
  used[kind].debt = limits.debt(used, kind, limit) + amount
  save(used, kind)
end

local function add_today(used, amount)
  used.today = math.max(0, used.today + amount)
  call('HSET', used.key, 'day', today, 'used', used.today)
  keep_until(used, (today + 1) * DAY)
end

-- Counts one request if the limit has room for it, and returns whether it had.
function limits.count_request(used, limit)
  if limit > 0 and limits.debt(used, 'requests', limit) + 1 > limit then return false end
  add_debt(used, 'requests', limit, 1)
  return true
end

-- If one of the job's limits has no room for `needed` tokens, returns its name and the milliseconds until it has.
function limits.check_tokens(used, job, needed)
  if job.per_day > 0 and used.today + needed > job.per_day then return 'tokens_per_day', (today + 1) * DAY - now end
  local renewal_ms = budgets.check(job, needed)
  if renewal_ms then return 'team_budget', renewal_ms end
  local excess = limits.debt(used, 'tokens', job.per_minute) + needed - job.per_minute
  if job.per_minute > 0 and excess > 0 then return 'tokens_per_minute', math.ceil(excess * MINUTE / job.per_minute) end
end

function limits.reserve(used, job)
  add_debt(used, 'tokens', job.per_minute, job.reserved)
  job.decay = used.tokens.decay
  add_today(used, job.reserved)
  budgets.charge(job, job.reserved)
end

-- Replaces what a job reserved by the tokens that it used. Of a reservation that has partly drained, it returns
-- no more than is left, since the rest of the debt is other jobs'.
function limits.settle(job, tokens)
  local used = limits.load(job.account)
  add_today(used, tokens - (math.floor(job.created / DAY) == today and job.reserved or 0))
  budgets.charge(job, tokens, job.reserved)
  if job.per_minute == 0 then return end
  local bucket = used.tokens
  drain(bucket, job.per_minute)
  local change = math.max(tokens - job.reserved, -still_held(bucket, job))
  if bucket.rate ~= job.per_minute then
    change = math.min(change, math.max(0, bucket.rate - bucket.debt)) -- as for all use under an earlier limit
  end
  bucket.debt = bucket.debt + change
  save(used, 'tokens')
end

return limits
