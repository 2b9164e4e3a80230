#!lua flags=allow-oom
-- Changes some fields of a team in one step, so that a change to the others is not undone.
-- Arguments: name, changes (field -> value).
-- Result: team (a Blob of the Team), or nothing if there is none of that name.
local script = require('store.script')

local args = script.args()
local stored = redis.call('HGET', K.teams, args.name)
if not stored then return script.result({}) end
local team = cjson.decode(stored)
for field, value in pairs(args.changes) do team[field] = value end
stored = cjson.encode(team)
redis.call('HSET', K.teams, args.name, stored)
return script.result({ team = script.attach(stored) })
