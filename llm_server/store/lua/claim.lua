#!lua flags=allow-oom
-- A worker takes a job that it popped from a backend's RQ queue.
-- ARGV: the job; the backend; a name for this attempt, which every later step must give.
-- Result: nil if the job has ended or moved, else {RQ's job data, slot, what the slot holds}.
--include lanes
local id, backend, holder = ARGV[1], ARGV[2], ARGV[3]
local row = call('HMGET', K.job .. id, 'job', 'data')
local job = row[1] and cjson.decode(row[1])
if not job or job.state ~= 'leased' or job.backend ~= backend then return nil end
job.state = 'running'
call('HSET', K.job .. id, 'job', cjson.encode(job), 'holder', holder)
call('ZADD', K.leases, now + LEASE, id)
return { row[2], tonumber(job.slot), call('HGET', K.holds .. backend, job.slot) or '' }
