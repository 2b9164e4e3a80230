#!lua flags=allow-oom
-- Replace the first entries of the ledger by their sums.
-- ARGV: how many entries; the first of them; the last of them; their Sums (folding.py).
-- Result: 1, or 0 if another process has folded them.
--include series
local DAY = 86400000
local count = tonumber(ARGV[1])
if call('LINDEX', K.ledger, 0) ~= ARGV[2] or call('LINDEX', K.ledger, count - 1) ~= ARGV[3] then return 0 end
local sums = cjson.decode(ARGV[4])
call('LTRIM', K.ledger, count, -1)

call('HSETNX', K.totals, 'version', sums.version)
for field, amount in pairs(sums.totals) do call('HINCRBY', K.totals, field, amount) end
for _, step in ipairs(sums.series) do
  local key = step_key(step[1], step[2])
  for field, amount in pairs(step[3]) do call('HINCRBY', key, field, amount) end
  keep_step(step[1], step[2])
end
for backend, speed in pairs(sums.speeds) do call('HSET', K.speeds, backend, cjson.encode(speed)) end
call('PEXPIRE', K.speeds, 30 * DAY)

-- The last requests of a purged account end after the purge, and must not bring its name back.
local exists = { [''] = true, [sums.anonymous] = true }
local function kept(account)
  if exists[account] == nil then exists[account] = call('EXISTS', K.account .. account) == 1 end
  return exists[account]
end

local days = {}
for _, row in ipairs(sums.usage) do
  local day, account, model, used = unpack(row)
  if kept(account) then
    local key = K.usage_day .. sums.version .. ':' .. day
    local models = cjson.decode(call('HGET', key, account) or '{}')
    local before = models[model] or {}
    for i, amount in ipairs(used) do before[i] = (before[i] or 0) + amount end
    models[model] = before
    call('HSET', key, account, cjson.encode(models))
    call('ZINCRBY', K.usage .. 'ranks:' .. day, used[8], account) -- by engine time
    days[day] = true
  end
end
for day in pairs(days) do
  call('ZADD', K.usage .. 'days', day, day)
  call('PEXPIREAT', K.usage .. 'ranks:' .. day, (day + 1) * DAY)
end

local recent = {}
for _, row in ipairs(sums.recent) do
  if kept(row[2]) then recent[#recent + 1], recent[#recent + 2] = row[1], row[3] end
end
if #recent > 0 then
  call('ZADD', K.recent, unpack(recent))
  call('ZREMRANGEBYRANK', K.recent, 0, -sums.most_recent - 1)
  call('ZREMRANGEBYSCORE', K.recent, '-inf', now - sums.recent_ms)
  call('PEXPIRE', K.recent, sums.recent_ms)
end
return 1
