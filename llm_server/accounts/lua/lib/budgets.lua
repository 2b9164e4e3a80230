-- A team's budget of tokens for a day or a month, by the calendar in UTC. A budget of 0 is no limit.
-- A team's hash has `day` and `month`, each the first day of that period, and `day_used` and `month_used`.
-- Both are counted for every team, so that a budget that is set later starts from what has been used.
local now = require('store.clock').now
local call = redis.call
local budgets = {}
local DAY = 86400000
local MONTH_DAYS = { 31, 30, 31, 30, 31, 31, 30, 31, 30, 31, 31 } -- from March, so that the leap day comes last
local today = math.floor(now / DAY)

-- The number of the first of March, in days since 1970.
local function march_of(year)
  return 365 * year + math.floor(year / 4) - math.floor(year / 100) + math.floor(year / 400) - 719468
end

-- The first day of the present period, and of the next.
local function bounds(period)
  if period == 'day' then return today, today + 1 end
  local year = 1970 + math.floor(today / 365)
  while march_of(year) > today do year = year - 1 end
  local first = march_of(year)
  for _, days in ipairs(MONTH_DAYS) do
    if today < first + days then return first, first + days end
    first = first + days
  end
  return first, march_of(year + 1)
end

-- Returns the tokens that a team has used or reserved in the present period, and the period's bounds.
function budgets.used(team, period)
  local first, following = bounds(period)
  local row = call('HMGET', K.team_tokens .. team, period, period .. '_used')
  return tonumber(row[1]) == first and tonumber(row[2]) or 0, first, following
end

-- If the budget of the job's team has no room for `needed` tokens, returns the milliseconds until it is renewed.
function budgets.check(job, needed)
  if not job.team_budget then return nil end
  local used, _, following = budgets.used(job.team, job.team_period)
  if used + needed > job.team_budget then return following * DAY - now end
end

-- Adds `tokens`, and gives back `refund` in the periods that had begun when the job was admitted.
function budgets.charge(job, tokens, refund)
  if not job.team then return end
  local key = K.team_tokens .. job.team
  for _, period in ipairs({ 'day', 'month' }) do
    local used, first, following = budgets.used(job.team, period)
    local change = tokens - (refund and job.created >= first * DAY and refund or 0)
    call('HSET', key, period, first, period .. '_used', math.max(0, used + change))
    if used == 0 and period == 'month' then call('PEXPIREAT', key, following * DAY) end
  end
end

return budgets
