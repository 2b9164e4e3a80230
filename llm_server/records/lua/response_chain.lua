#!lua flags=no-writes
-- Read the items of a response and of its ancestors, newest first, a page at a time.
-- Arguments: id.
-- Result: missing, if one of them is gone; or else turns (input and output, as Blobs) and next_id, if more follow.
--   A page ends before a turn that is too large for a script, and then gives that turn's id as large_id.
local script = require('store.script')
local MAX_TURNS, MAX_BYTES = 200, 1048576

local id, turns, bytes = script.args().id, {}, 0
while id and #turns < MAX_TURNS and bytes < MAX_BYTES do
  local key = K.response .. id
  if redis.call('HSTRLEN', key, 'input') + redis.call('HSTRLEN', key, 'output') > MAX_BYTES then
    return script.result({ turns = turns, large_id = id, next_id = redis.call('HGET', key, 'parent') or nil })
  end
  local input, output, parent = unpack(redis.call('HMGET', key, 'input', 'output', 'parent'))
  if not input then return script.result({ missing = true }) end
  turns[#turns + 1] = { input = script.attach(input), output = script.attach(output) }
  id, bytes = parent, bytes + #input + #output
end
return script.result({ turns = turns, next_id = id or nil })
