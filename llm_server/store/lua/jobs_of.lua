#!lua flags=no-writes
-- The jobs on which an account's requests may be waiting, in the order in which to cancel them.
-- ARGV: the account. Result: its waiting jobs, those that anybody has joined, and all that have a slot.
--include lanes
local ids = {}
local function add(some)
  for _, id in ipairs(some) do ids[#ids + 1] = id end
end
for _, line in ipairs(lines_in(nil)) do add(call('ZRANGE', lane_of(line.name, ARGV[1]), 0, -1)) end
add(call('SMEMBERS', K.joined))
add(call('ZRANGE', K.leases, 0, -1))
return ids
