-- Reading and writing jobs. scheduler/job.py declares their fields.
local call = redis.call
local jobs = {}
local loaded = {} -- by id, so that a script has one table for each job, however it came by it

-- Returns the job, or false if there is none, and the fencing token of the attempt that runs it.
function jobs.load(id)
  local stored, fencing_token = unpack(call('HMGET', K.job .. id, 'job', 'holder'))
  stored = stored or call('HGET', K.job_copies, id)
  loaded[id] = stored and (loaded[id] or cjson.decode(stored))
  return loaded[id], fencing_token
end

-- Further arguments are other fields of the job's hash, and their values.
function jobs.save(job, ...)
  local stored = cjson.encode(job)
  loaded[job.id] = job
  call('HSET', K.job .. job.id, 'job', stored, ...)
  -- If the job's key is evicted or deleted, this copy still tells which slot and counts to give back.
  call('HSET', K.job_copies, job.id, stored)
end

function jobs.delete(job)
  call('DEL', K.job .. job.id)
  call('HDEL', K.job_copies, job.id)
end

function jobs.is_queued(job) return job.state == 'waiting' or job.state == 'paused' end

-- Among the requests that wait on a job that others have joined. Nil for any other job.
function jobs.highest_priority(job)
  local highest
  for priority, count in pairs(job.priorities or {}) do
    if count > 0 then highest = math.max(highest or -math.huge, tonumber(priority)) end
  end
  return highest
end

-- Later requests for the same reply no longer join this job.
function jobs.stop_sharing(job)
  if job.share and call('GET', K.in_flight .. job.entry) == job.id then call('DEL', K.in_flight .. job.entry) end
end

return jobs
