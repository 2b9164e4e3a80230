-- The records of recent requests. Successes are a sorted set by time. Failures are kept apart from them, in
-- the logs that aggregation.py names. A log is a sorted set in the order of its members, each of which is
-- "group\ntime\nentry". A full log drops the oldest failure of its largest group, so a flood displaces itself.
local now = require('store.clock').now
local call = redis.call
local recent = {}

-- `requests` are RecentRequests (aggregation.py).
function recent.add_successes(requests, most, lifetime_ms)
  if #requests == 0 then return end
  local members = {}
  for i, request in ipairs(requests) do members[2 * i - 1], members[2 * i] = request.at, request.entry end
  call('ZADD', K.recent, unpack(members))
  call('ZREMRANGEBYRANK', K.recent, 0, -most - 1)
  call('ZREMRANGEBYSCORE', K.recent, '-inf', now - lifetime_ms)
  call('PEXPIRE', K.recent, lifetime_ms)
end

-- The bounds of a group's members. '\v' is the character after '\n'.
local function range(group) return '[' .. group .. '\n', '(' .. group .. '\v' end

local function oldest_of(log, group)
  local first, last = range(group)
  return call('ZRANGEBYLEX', K.failures .. log, first, last, 'LIMIT', 0, 1)[1]
end

-- Groups are ranked by size, and those of one size by the age of their oldest failure.
local function rank(log, group)
  local oldest = oldest_of(log, group)
  if not oldest then return call('ZREM', K.failure_groups .. log, group) end
  local size = call('ZLEXCOUNT', K.failures .. log, range(group))
  call('ZADD', K.failure_groups .. log, size - tonumber(string.match(oldest, '\n(%d+)\n')) / 1e13, group)
end

function recent.remove_failure(log, member)
  call('ZREM', K.failures .. log, member)
  rank(log, string.match(member, '^[^\n]*'))
end

function recent.add_failures(log, requests, most, lifetime_ms)
  if #requests == 0 then return end
  local groups = {}
  for _, request in ipairs(requests) do
    call('ZADD', K.failures .. log, 0, string.format('%s\n%013.0f\n', request.group, request.at) .. request.entry)
    groups[request.group] = true
  end
  for group in pairs(groups) do rank(log, group) end
  for _ = most + 1, call('ZCARD', K.failures .. log) do
    recent.remove_failure(log, oldest_of(log, call('ZRANGE', K.failure_groups .. log, -1, -1)[1]))
  end
  call('PEXPIRE', K.failures .. log, lifetime_ms)
  call('PEXPIRE', K.failure_groups .. log, lifetime_ms)
end

return recent
