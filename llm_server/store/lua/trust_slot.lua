#!lua flags=allow-oom
-- Whether a job's slot holds what the job put there.
-- ARGV: the job; its holder; the shelf; the file that it restored, or ''; that State's nonce.
-- Result: 1 unless an embedding may have displaced it, or the file's name has gone to another state.
--include shelf
local state = ARGV[4] ~= '' and load_state(ARGV[3], ARGV[4])
local same = ARGV[4] == '' or (state and state.nonce == ARGV[5])
return same and alone(ARGV[1], ARGV[2]) and 1 or 0
