#!lua
-- Find the saved state that holds the most of a prompt, and note that its prefixes have been seen.
-- ARGV: the shelf; the engine's identity; the backend; the job; its holder; how long a prefix is
--       remembered; the prefixes' digests, longest first.
-- Result: nil if the job may not trust its slot, else {now, the backend's measurements, then for each
--         digest: 1 if it was seen before, and the smallest State that holds it or ''}
--include shelf
local shelf, identity, ttl = ARGV[1], ARGV[2], tonumber(ARGV[6])
local MOST_SEEN = 50000
local seen, result, used = K.seen .. identity, { now, call('HGETALL', K.state_gain .. ARGV[3] .. identity) }, false
if not alone(ARGV[4], ARGV[5]) then return nil end
for i = 7, #ARGV do
  local file = files_holding(shelf, identity, ARGV[i], 1)[1]
  local state, json = nil, ''
  if file then state, json = load_state(shelf, file) end
  -- A shared prefix stays in use for as long as the conversations that begin with it do.
  if state and (state.exact or not used) then call('ZADD', K.states .. shelf, now, file) end
  used = used or file
  result[#result + 1] = 1 - call('ZADD', seen, now, ARGV[i])
  result[#result + 1] = json
end
call('ZREMRANGEBYRANK', seen, 0, -MOST_SEEN - 1)
call('ZREMRANGEBYSCORE', seen, 0, now - ttl)
call('PEXPIRE', seen, ttl)
return result
