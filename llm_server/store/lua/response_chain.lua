#!lua flags=no-writes
-- The items of a response and of those before it, newest first, as far as one call should go.
-- ARGV: id. Result: {the id to go on from, or ''; then input, output, ...}, or nil if one is missing.
local MOST, BYTES = 200, 1048576
local id, result, bytes = ARGV[1], { '' }, 0
while id and #result < 2 * MOST and bytes < BYTES do
  local row = redis.call('HMGET', K.response .. id, 'input', 'output', 'parent')
  if not row[1] then return nil end
  result[#result + 1] = row[1]
  result[#result + 1] = row[2]
  id, bytes = row[3], bytes + #row[1] + #row[2]
end
result[1] = id or ''
return result
