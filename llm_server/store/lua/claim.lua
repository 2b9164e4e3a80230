#!lua flags=allow-oom
-- A worker takes the next job from a backend's RQ queue.
-- ARGV: the backend; a name for this attempt, which every later step must give.
-- Result: nil if there is none, else {the job, RQ's job data, slot, what the slot holds}.
--include base
local backend, holder = ARGV[1], ARGV[2]
local id = call('LPOP', K.queue .. backend)
if not id then return nil end
local row = call('HMGET', K.job .. id, 'data', 'slot')
call('HSET', K.job .. id, 'holder', holder)
call('ZADD', K.leases, now + LEASE, id)
return { id, row[1], tonumber(row[2]), call('HGET', K.holds .. backend, row[2]) or '' }
