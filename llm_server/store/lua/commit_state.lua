#!lua flags=allow-oom
-- A reserved state is on disk, whole: from now on it can be found.
-- ARGV: the shelf; the State; the job; its holder; max_files; max_bytes.
-- Result: the files that were given up, which include this one if it cannot be kept.
--include shelf
local shelf, state, max_bytes = ARGV[1], cjson.decode(ARGV[2]), tonumber(ARGV[6])
local reserved = load_state(shelf, state.file)
if reserved and reserved.nonce ~= state.nonce then return {} end
if reserved then drop(shelf, reserved) end
call('HSET', K.state_sizes .. shelf, 'token', state.bytes / state.tokens)
if not reserved or state.bytes > max_bytes or not may_save(state, ARGV[3], ARGV[4]) then
  call('ZADD', K.state_trash .. shelf, now, state.file)
  return { state.file }
end
keep(shelf, state, ARGV[2])
shrink(shelf, tonumber(ARGV[5]), max_bytes)
call('ZREM', K.state_trash .. shelf, state.file)
call('ZADD', K.states .. shelf, now, state.file)
for _, digest in ipairs(state.digests) do call('ZADD', K.state_owners .. shelf, 0, index_entry(state, digest)) end
return dropped
