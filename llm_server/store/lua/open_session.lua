#!lua flags=allow-oom
-- Start a session, and take back the attempt that was counted for it. An operator can sign in to a full Redis.
-- ARGV: who attempted; the key's id; the session's SHA-256; its milliseconds; the most sessions of one key.
-- Result: none.
--include base
local attempts, sessions = K.sign_ins .. ARGV[1], K.session .. ARGV[2]
if call('DECR', attempts) <= 0 then call('DEL', attempts) end
call('ZADD', sessions, now + ARGV[4], ARGV[3])
call('ZREMRANGEBYRANK', sessions, 0, -ARGV[5] - 1)
call('PEXPIRE', sessions, ARGV[4])
