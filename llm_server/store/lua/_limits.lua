-- Rate limits. A limit for each minute is a debt that drains at that rate; 0 is no limit.
--include base
local DAY = 86400000
local today = math.floor(now / DAY)

local function debt(account, kind, limit)
  if limit == 0 then return 0 end
  local row = call('HMGET', K.limits .. account, kind, kind .. '_at')
  if not row[1] then return 0 end
  return math.max(0, row[1] - math.max(0, now - row[2]) * limit / 60000)
end

local function keep_limits(account, ms)
  if call('PTTL', K.limits .. account) < ms then call('PEXPIRE', K.limits .. account, math.ceil(ms) + 1000) end
end

local function owe(account, kind, limit, amount)
  if limit == 0 then return end
  amount = math.max(0, amount)
  call('HSET', K.limits .. account, kind, amount, kind .. '_at', now)
  keep_limits(account, amount * 60000 / limit)
end

local function used_today(account, limit)
  if limit == 0 then return 0 end
  local row = call('HMGET', K.limits .. account, 'day', 'used')
  return tonumber(row[1]) == today and tonumber(row[2]) or 0
end

local function use_today(account, limit, amount)
  if limit == 0 then return end
  call('HSET', K.limits .. account, 'day', today, 'used', math.max(0, amount))
  keep_limits(account, (today + 1) * DAY - now)
end

-- Replace what a job reserved by what it used.
local function settle_tokens(job, used)
  local account = job.account
  owe(account, 'tokens', job.per_minute, debt(account, 'tokens', job.per_minute) + used - job.reserved)
  use_today(account, job.per_day, used_today(account, job.per_day) + used - (job.day == today and job.reserved or 0))
end
