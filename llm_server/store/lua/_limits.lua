-- Rate limits. A limit for each minute is a debt that drains at that rate; 0 is no limit.
-- What an account has used is read once by `limits_of`, changed in memory, and written once by `save_limits`.
--include base
local DAY = 86400000
local today = math.floor(now / DAY)

local function limits_of(account)
  local key = K.limits .. account
  local row = call('HMGET', key, 'requests', 'requests_at', 'tokens', 'tokens_at', 'day', 'used', 'expires')
  return {
    key = key, requests = row[1], requests_at = row[2], tokens = row[3], tokens_at = row[4],
    used = tonumber(row[5]) == today and tonumber(row[6]) or 0, expires = tonumber(row[7]) or 0, needed = 0, changes = {},
  }
end

local function change(limits, field, value, other, its_value, needed)
  local changes, last = limits.changes, #limits.changes
  changes[last + 1], changes[last + 2], changes[last + 3], changes[last + 4] = field, value, other, its_value
  limits.needed = math.max(limits.needed, needed)
end

local function save_limits(limits)
  if #limits.changes == 0 then return end
  call('HSET', limits.key, unpack(limits.changes))
  if limits.needed > limits.expires then
    local expires = math.ceil(limits.needed) + 60000 -- with time to spare, so that few requests need this
    call('HSET', limits.key, 'expires', expires)
    call('PEXPIREAT', limits.key, expires)
  end
end

local function debt(limits, kind, limit)
  if limit == 0 or not limits[kind] then return 0 end
  return math.max(0, limits[kind] - math.max(0, now - limits[kind .. '_at']) * limit / 60000)
end

local function owe(limits, kind, limit, amount)
  if limit == 0 then return end
  amount = math.max(0, amount)
  change(limits, kind, amount, kind .. '_at', now, now + amount * 60000 / limit)
end

local function use_today(limits, limit, amount)
  if limit > 0 then change(limits, 'day', today, 'used', math.max(0, amount), (today + 1) * DAY) end
end

-- Returns whether the limit has room for one more request, and the debt after it.
local function count_request(limits, limit)
  local requests = debt(limits, 'requests', limit)
  if limit > 0 and requests + 1 > limit then return false, requests end
  owe(limits, 'requests', limit, requests + 1)
  return true, requests + 1
end

-- Replace what a job reserved by what it used.
local function settle_tokens(job, used)
  if job.per_minute + job.per_day == 0 then return end
  local limits = limits_of(job.account)
  owe(limits, 'tokens', job.per_minute, debt(limits, 'tokens', job.per_minute) + used - job.reserved)
  use_today(limits, job.per_day, limits.used + used - (job.day == today and job.reserved or 0))
  save_limits(limits)
end
