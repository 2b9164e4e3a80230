-- A job's journal: what its engine has written, from which any worker can go on with the reply (scheduler/journal.py).
-- While the job runs, the journal is named after its fencing token. So a worker that has lost the lease finds no
-- journal to add to, and one RPUSHX both fences and records a stream's tokens.
local call = redis.call
local journal = {}

function journal.exists(job) return job.journal and call('EXISTS', K.journal .. job.journal) == 1 end

-- Renames the journal, if there is one. Returns how many pieces it has, or nil if there was one and it is lost.
function journal.hand_to(job, name)
  local pieces = job.journal and call('LLEN', K.journal .. job.journal) or 0
  if pieces > 0 then
    call('RENAME', K.journal .. job.journal, K.journal .. name)
    job.has_journal = true
  end
  job.journal = name
  if pieces > 0 or not job.has_journal then return pieces end
end

function journal.delete(job)
  if job.journal then call('UNLINK', K.journal .. job.journal) end
  job.journal, job.has_journal = nil, nil
end

return journal
