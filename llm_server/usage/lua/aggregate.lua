#!lua flags=allow-oom
-- Remove a batch of entries from the front of the ledger, and add their sums to the stored aggregates.
-- Arguments: count, first and last (Blobs of the batch's first and last entry), sums (Sums, aggregation.py).
-- Result: applied, which is false if another process has already aggregated the batch.
local script = require('store.script')
local recent = require('usage.recent')
local series = require('usage.series')
local args = script.args()
local sums = args.sums
local DAY_MS = 86400000

-- The last requests of a purged account end after the purge, and must not bring its name back.
local teams = { [''] = '', [sums.anonymous] = '' } -- by account; false if there is no such account
local function account_exists(account)
  if teams[account] == nil then
    local stored = redis.call('GET', K.account .. account)
    teams[account] = stored and (cjson.decode(stored).team or '')
  end
  return teams[account] ~= false
end

local function increment(key, counters)
  for field, amount in pairs(counters) do redis.call('HINCRBY', key, field, amount) end
end

local function add_daily_usage()
  local days = {}
  for _, row in ipairs(sums.usage) do
    if account_exists(row.account) then
      local key = K.usage_day .. sums.version .. ':' .. row.day
      local models = cjson.decode(redis.call('HGET', key, row.account) or '{}')
      local team = teams[row.account]
      local model_and_team = team == '' and row.model or row.model .. '|' .. team
      local amounts = models[model_and_team] or {}
      for i, amount in ipairs(row.amounts) do amounts[i] = (amounts[i] or 0) + amount end
      models[model_and_team] = amounts
      redis.call('HSET', key, row.account, cjson.encode(models))
      redis.call('ZINCRBY', K.usage .. 'ranks:' .. row.day, row.engine_ms, row.account)
      days[row.day] = true
    end
  end
  for day in pairs(days) do
    redis.call('ZADD', K.usage .. 'days', day, day)
    redis.call('PEXPIREAT', K.usage .. 'ranks:' .. day, (day + 1) * DAY_MS)
  end
end

local function of_existing_accounts(requests)
  local kept = {}
  for _, request in ipairs(requests) do
    if account_exists(request.account) then kept[#kept + 1] = request end
  end
  return kept
end

if redis.call('LINDEX', K.ledger, 0) ~= script.blob(args.first)
  or redis.call('LINDEX', K.ledger, args.count - 1) ~= script.blob(args.last) then
  return script.result({ applied = false })
end
redis.call('LTRIM', K.ledger, args.count, -1)

redis.call('HSETNX', K.totals, 'version', sums.version)
increment(K.totals, sums.totals)
for _, step in ipairs(sums.series) do
  increment(series.key(step.span, step.start), step.counters)
  series.set_expiry(step.span, step.start)
end
for backend, speed in pairs(sums.speeds) do redis.call('HSET', K.speeds, backend, cjson.encode(speed)) end
redis.call('PEXPIRE', K.speeds, 30 * DAY_MS)
add_daily_usage()
recent.add_successes(of_existing_accounts(sums.recent), sums.max_recent, sums.recent_ms)
for log, requests in pairs(sums.failures) do
  recent.add_failures(log, of_existing_accounts(requests), sums.max_failures[log], sums.recent_ms)
end
return script.result({ applied = true })
