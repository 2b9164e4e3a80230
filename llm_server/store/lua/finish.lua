#!lua flags=allow-oom
-- End a job, or move it to another backend, and give its slot to whoever is next.
-- ARGV: the job; its holder; an Outcome (leases.py); the events not yet sent; all its events.
-- Result: none.
--include ending
--include cache
local id, holder, outcome, rest, whole = ARGV[1], ARGV[2], cjson.decode(ARGV[3]), ARGV[4], ARGV[5]
local job, its_holder = load_job(id)
if its_holder ~= holder then return end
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
post()
