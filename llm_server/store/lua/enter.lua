#!lua flags=allow-oom
-- Find a caller and count one request against its limit.
-- ARGV: the key's SHA-256, or '' for a caller without one; that caller's account and tier;
--       JSON of each tier's {requests, tokens} a minute; 1 to count the request, 0 only to look;
--       for a request that has been a hit before: its id, entry and model, and its Account as it was then.
-- Result: nil for an unknown key, else
--         {KeyRecord, Account, now, allowed, request debt, token debt, the events if it is a hit again}.
--include limits
--include cache
local digest, account, tier, tiers, counts = ARGV[1], ARGV[2], ARGV[3], cjson.decode(ARGV[4]), ARGV[5] == '1'
local key_json, account_json, key = '', '', nil
if digest ~= '' then
  key_json = call('GET', K.key .. digest)
  if not key_json then return nil end
  key = cjson.decode(key_json)
  account_json = call('GET', K.account .. key.account)
  account, tier = key.account, cjson.decode(account_json).tier
  counts = counts and (key.expires == 0 or key.expires * 1000 > now)
end

local rates, limits, events = tiers[tier] or { 0, 0 }, limits_of(account), false
local allowed, requests = true, debt(limits, 'requests', rates[1])
if counts then
  allowed, requests = count_request(limits, rates[1])
  save_limits(limits)
  if allowed and ARGV[9] == account_json then events = replay(ARGV[6], account, key.id, ARGV[7], ARGV[8]) end
end
local tokens = math.ceil(debt(limits, 'tokens', rates[2]))
return { key_json, account_json, now, allowed and 1 or 0, tostring(requests), tokens, events }
