#!lua flags=allow-oom
-- Find a caller and count one request against its limit.
-- ARGV: the key's SHA-256, or '' for a caller without one; that caller's account and tier;
--       JSON of each tier's {requests, tokens} a minute; 1 to count the request, 0 only to look;
--       for a request that has been a hit before: its id, and a KnownHit (callers.py), field by field.
-- Result: nil for an unknown key, else
--         {KeyRecord, Account, now, allowed, request debt, token debt, 1 if it is that hit again}.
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

local rates, limits, hit = tiers[tier] or { 0, 0 }, limits_of(account), false
local allowed, requests = true, debt(limits, 'requests', rates[1])
if counts then
  allowed, requests = count_request(limits, rates[1])
  save_limits(limits)
  hit = allowed and ARGV[10] == account_json and replay(ARGV[6], account, key.id, ARGV[7], ARGV[9], ARGV[8])
end
local tokens = math.ceil(debt(limits, 'tokens', rates[2]))
return { key_json, account_json, now, allowed and 1 or 0, tostring(requests), tokens, hit and 1 or 0 }
