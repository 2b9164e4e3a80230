#!lua flags=no-writes
-- What is known of some backends.
-- Arguments: ids.
-- Result: backends, a BackendStatus (backends.py) for each id.
local script = require('store.script')
local backends = require('scheduler.backends')
local call = redis.call

local found = {}
for _, id in ipairs(script.args().ids) do
  local info, detail, error_at = unpack(call('HMGET', K.backend .. id, 'info', 'error', 'error_at'))
  found[id] = {
    state = backends.state(id), health = backends.record(id).health, busy = call('HLEN', K.busy .. id),
    info = script.attach(info), error = detail or nil, error_at = tonumber(error_at),
  }
end
return script.result({ backends = found })
