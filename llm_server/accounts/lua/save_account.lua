#!lua flags=allow-oom
-- Adds, replaces or deletes an account's record, with its entries in the indexes. It runs on a full Redis too,
-- where suspending and deleting must still work.
-- Arguments: name; old and new (Blobs of its Account, left out where there is none);
--            old_email and new_email (as they are indexed); max_people, if it is new and a frontend's person.
-- Result: saved, which is false if the stored record is not `old`, or if that person has an account already;
--         too_many, if the frontend has made max_people accounts.
local script = require('store.script')
local call = redis.call

local args = script.args()
local name, key = args.name, K.account .. args.name
local old, new = args.old and script.blob(args.old), args.new and script.blob(args.new)
if call('GET', key) ~= (old or false) then return script.result({ saved = false }) end

local function is_set(text) return text and text ~= '' end

local function unlist(account)
  if is_set(account.team) then call('ZREM', K.team_members .. account.team, name) end
  if is_set(account.person) then call('HDEL', K.people .. account.frontend, account.person) end
  if call('HGET', K.account_emails, args.old_email) == name then call('HDEL', K.account_emails, args.old_email) end
end

local function list(account)
  call('ZADD', K.accounts, 0, name)
  if is_set(account.team) then call('ZADD', K.team_members .. account.team, 0, name) end
  if is_set(account.person) then call('HSET', K.people .. account.frontend, account.person, name) end
  if is_set(args.new_email) then call('HSETNX', K.account_emails, args.new_email, name) end
end

local account = new and cjson.decode(new)
if args.max_people then
  local people = K.people .. account.frontend
  if call('HEXISTS', people, account.person) == 1 then return script.result({ saved = false }) end
  if call('HLEN', people) >= args.max_people then return script.result({ saved = false, too_many = true }) end
end
if old then unlist(cjson.decode(old)) end
if new then
  call('SET', key, new)
  list(account)
else
  call('DEL', key)
end
return script.result({ saved = true })
