#!lua flags=allow-oom
-- End jobs, or move them to another backend, and give each slot to whoever is next.
-- ARGV: for each job, its id; its holder; an Outcome (leases.py); the events not yet sent; all its events.
-- Result: none.
--include ending
--include cache
local function finish(job, outcome, rest, whole)
  local failure = outcome.failure
  if outcome.fault == 'down' then
    call('HSET', K.backend .. job.backend, 'up_until', 0)
    call('DEL', K.holds .. job.backend, K.vouched .. job.backend)
  elseif outcome.fault == 'backend' then
    job.unfit = job.unfit .. job.backend .. ','
  end
  if outcome.detail then call('HSET', K.backend .. job.backend, 'error', outcome.detail, 'error_at', now) end

  if outcome.fault and #backends_for(job) > 0 then
    retry(job, failure, outcome)
  else
    if not failure then
      learn_pace(job, { now - job.started, outcome.prompt - outcome.cached + 2 * outcome.completion, outcome.completion })
      if job.store then remember(job, whole, outcome) end
    end
    conclude(job, failure, outcome, rest, whole)
  end
  dispatch_after(job)
end

for i = 1, #ARGV, 5 do
  local job, holder = load_job(ARGV[i])
  if holder == ARGV[i + 1] then finish(job, cjson.decode(ARGV[i + 2]), ARGV[i + 3], ARGV[i + 4]) end
end
post()
