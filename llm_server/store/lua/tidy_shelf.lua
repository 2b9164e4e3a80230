#!lua flags=allow-oom
-- Hold a shelf to its bounds, and hand out the files that are to be erased.
-- ARGV: the shelf; max_files; max_bytes; how long the caller has to erase them, or 0 only to look.
-- Result: the files. Until that time is up they go to nobody else, and their names are not used again.
--include shelf
local shelf, patience = ARGV[1], tonumber(ARGV[4])
local trash = K.state_trash .. shelf
shrink(shelf, tonumber(ARGV[2]), tonumber(ARGV[3]))
local files = call('ZRANGEBYSCORE', trash, 0, now, 'LIMIT', 0, 64)
for _, file in ipairs(files) do
  local abandoned = load_state(shelf, file)
  if abandoned then drop(shelf, abandoned) end
  if patience > 0 then call('ZADD', trash, now + patience, file) end
end
return files
