#!lua flags=allow-oom
-- Finds a caller, and counts one request against its limit.
-- Arguments: digest (the key's SHA-256), or for a caller without a key, account, tier and any team;
--            person (the address or id that the request names), and matched if auth.match_email covers it;
--            rates (each tier's requests and tokens a minute); count (false only looks).
-- Result: an _Authenticated (callers.py), with no key if there is none of that digest.
local now = require('store.clock').now
local script = require('store.script')
local limits = require('accounts.limits')
local call = redis.call

local args, result = script.args(), {}

local function stored_person(frontend)
  local name = args.matched and call('HGET', K.account_emails, args.person)
    or call('HGET', K.people .. frontend, args.person)
  return name and call('GET', K.account .. name)
end

local account = { name = args.account, tier = args.tier, team = args.team }
if args.digest then
  local stored_key = call('GET', K.key .. args.digest)
  if not stored_key then return script.result({}) end
  local key = cjson.decode(stored_key)
  if key.expires > 0 and key.expires * 1000 <= now then return script.result({ expired = true }) end
  local stored_account = call('GET', K.account .. key.account)
  if not stored_account then return script.result({}) end
  account = cjson.decode(stored_account)
  result.key = script.attach(stored_key)
  -- A frontend that is not active speaks for nobody, and is refused as itself.
  if key.frontend and args.person and (account.state or 'active') == 'active' then
    local person = stored_person(key.account)
    if not person then
      return script.result({ key = result.key, account = script.attach(stored_account), newcomer = true })
    end
    stored_account, account = person, cjson.decode(person)
  end
  result.account = script.attach(stored_account)
end
if (account.team or '') ~= '' then result.team = script.attach(call('HGET', K.teams, account.team)) end

local rates, used = args.rates[account.tier] or { requests = 0, tokens = 0 }, limits.load(account.name)
result.over_limit = args.count and not limits.count_request(used, rates.requests)
result.request_debt = limits.debt(used, 'requests', rates.requests)
result.token_debt = math.ceil(limits.debt(used, 'tokens', rates.tokens))
return script.result(result)
