#!lua flags=allow-oom
-- Give up one state: it is damaged or useless, or its save did not end well.
-- ARGV: the shelf; the file; the State's nonce; how long the engine may still be writing the file.
-- Result: the files that can be removed now.
--include shelf
local shelf, file = ARGV[1], ARGV[2]
local state = load_state(shelf, file)
if state and state.nonce ~= ARGV[3] then return {} end
if state then drop(shelf, state) end
call('ZADD', K.state_trash .. shelf, now + ARGV[4], file)
return { file }
