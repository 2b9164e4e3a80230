#!lua flags=allow-oom
-- Give up the expired states of every shelf, those of engines that are no longer in the settings too.
-- ARGV: the ttl.
-- Result: {folder, file, folder, file, ...}
--include shelf
local shelves, result = call('HGETALL', K.state_folders), {}
for i = 1, #shelves, 2 do
  for _, file in ipairs(call('ZRANGEBYSCORE', K.states .. shelves[i], 0, now - ARGV[1])) do
    drop(shelves[i], (load_state(shelves[i], file)))
    result[#result + 1] = shelves[i + 1]
    result[#result + 1] = file
  end
end
return result
