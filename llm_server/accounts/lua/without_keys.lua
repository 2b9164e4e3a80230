#!lua flags=no-writes
-- Finds the accounts that can no longer call: they are not active, or have no valid key and no frontend that has one.
-- Arguments: accounts.
-- Result: accounts, those of them that cannot call.
local now = require('store.clock').now
local script = require('store.script')
local call = redis.call

local function is_valid(key_id, as_frontend)
  local digest = call('HGET', K.key_ids, key_id)
  local stored = digest and call('GET', K.key .. digest)
  local key = stored and cjson.decode(stored)
  return key and (key.expires == 0 or key.expires * 1000 > now) and (key.frontend or not as_frontend)
end

local function has_valid_key(account, as_frontend)
  local cursor = '0'
  repeat
    local page = call('SSCAN', K.account_keys .. account, cursor)
    for _, key_id in ipairs(page[2]) do
      if is_valid(key_id, as_frontend) then return true end
    end
    cursor = page[1]
  until tonumber(cursor) == 0
  return false
end

local function can_call(name, as_frontend)
  local stored = call('GET', K.account .. name)
  local account = stored and cjson.decode(stored)
  if not account or (account.state or 'active') ~= 'active' then return false end
  if has_valid_key(name, as_frontend) then return true end
  return not as_frontend and (account.frontend or '') ~= '' and can_call(account.frontend, true)
end

local found = {}
for _, account in ipairs(script.args().accounts) do
  if not can_call(account, false) then found[#found + 1] = account end
end
return script.result({ accounts = found })
