#!lua flags=allow-oom
-- A web process's round of one kind: renew its leases, take over lapsed ones, and drop what has expired.
-- ARGV: the kind; a token for new leases, or '' to take none; 'renew' or 'release'; then id, token, ...
-- Result: {ids whose lease is lost, ids newly leased, erased ids}
--include record
local MOST = 200 -- of each kind in one call
local kind, token = KINDS[ARGV[1]], ARGV[2]
local lost, taken = {}, {}
for i = 4, #ARGV, 2 do
  if drives(ARGV[i], ARGV[i + 1]) then
    call('ZADD', kind.active, ARGV[3] == 'renew' and now + LEASE or 0, ARGV[i])
  else
    lost[#lost + 1] = ARGV[i]
  end
end

local function due(key) return call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, MOST) end

if token ~= '' then
  for _, id in ipairs(due(kind.active)) do
    if call('EXISTS', key_of(id)) == 1 then
      lease(id, token)
      taken[#taken + 1] = id
    else
      call('ZREM', kind.active, id)
    end
  end
  for _, id in ipairs(due(kind.expiry)) do drop(id) end
  if kind == KINDS.batch then
    for _, id in ipairs(due(KINDS.file.expiry)) do drop(id) end
  end
end
return { lost, taken, erased }
