-- The ledger has one entry for each request that has ended: a LedgerEntry (usage/ledger.py), field by field.
local now = require('store.clock').now
local ledger = { NO_USAGE = { prompt = 0, completion = 0, cached = 0 } }
local SUCCESS = { status = 200, code = '', message = '' }

-- `requester` and `job` are as in scheduler/job.py, and `outcome` as in scheduler/leases.py.
function ledger.record(request, requester, job, failure, outcome)
  -- The web process may try again with a shorter prompt, so it records an overflow itself.
  if failure and failure.code == 'context_length_exceeded' then return end
  -- It always tries again without a preference that the engine has refused.
  if failure and failure.code == 'preference_refused' then return end
  -- This request only waited for its model to be loaded, and is now admitted again.
  if failure and failure.code == 'model_loaded' then return end
  local started, created = job.began or (job.state ~= 'waiting' and job.started) or now, requester.created
  local first = job.first or outcome.first
  local first_token_ms = first and math.max(0, started + first - created) or -1
  local cause = failure or SUCCESS
  redis.call('RPUSH', K.ledger, cjson.encode({
    request, now, requester.account, requester.key, job.model,
    cause.status, cause.code, requester.cache,
    math.max(0, started - created), first_token_ms, now - created + (requester.prepared_ms or 0),
    outcome.ms or job.ran_ms or 0,
    outcome.prompt, outcome.completion, outcome.cached, first or 0, outcome.reuse or '', job.backend or '',
    requester.asked_model or '', cause.redacted or cause.message, cause.param or '', cause.detail or '',
    '', true, requester.ignored_fields or '', job.pauses or 0, job.paused_ms or 0, job.resume_ms or 0,
  }))
end

return ledger
