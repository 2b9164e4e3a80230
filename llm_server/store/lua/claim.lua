#!lua flags=allow-oom
-- A worker takes the next jobs from a backend's RQ queue, having waited for one ring of its bell.
-- ARGV: the backend; how many at most; a name for this attempt. That and a job's number, from 1, make its
--       holder, which every later step must give.
-- Result: for each, {the job, RQ's job data, slot, what the slot holds}.
--include base
local backend, most, holder = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local jobs = call('LPOP', K.queue .. backend, most) or {}
if #jobs > 1 then call('LPOP', K.bell .. backend, #jobs - 1) end
for i, id in ipairs(jobs) do
  local row = call('HMGET', K.job .. id, 'data', 'slot')
  call('HSET', K.job .. id, 'holder', holder .. i)
  call('ZADD', K.leases, now + LEASE, id)
  jobs[i] = { id, row[1], tonumber(row[2]), call('HGET', K.holds .. backend, row[2]) or '' }
end
return jobs
