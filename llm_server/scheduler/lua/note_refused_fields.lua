#!lua flags=allow-oom
-- A backend has said that it knows no such fields. Web processes learn of it with their next heartbeat.
-- Arguments: backend, fields.
local clock = require('store.clock')
local script = require('store.script')
local call = redis.call

local args = script.args()
local key = K.backend .. args.backend
local known = call('HGET', key, 'refused_fields') or ' '
local all = known
for _, field in ipairs(args.fields) do
  if not string.find(all, ' ' .. field .. ' ', 1, true) then all = all .. field .. ' ' end
end
if all ~= known then
  call('HSET', key, 'refused_fields', all)
  call('SET', K.backends_version, clock.microseconds)
end
return script.result({ changed = all ~= known })
