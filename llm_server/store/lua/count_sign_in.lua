#!lua flags=allow-oom
-- Count an attempt to sign in before its key is looked at, so that attempts at once cannot pass the limit.
-- ARGV: who attempts; the limit; the milliseconds for which attempts count.
-- Result: 0 if it may go ahead, else the milliseconds until one may.
local key = K.sign_ins .. ARGV[1]
if tonumber(redis.call('GET', key) or 0) >= tonumber(ARGV[2]) then return math.max(1, redis.call('PTTL', key)) end
if redis.call('INCR', key) == 1 then redis.call('PEXPIRE', key, ARGV[3]) end
return 0
