--include base
-- One Entry (ledger.py) for each request. An overflow is left to its web process, which may try again.
local function record(request, who, job, failure, outcome)
  if failure and failure.code == 'context_length_exceeded' then return end
  local started = job.state ~= 'waiting' and job.started or now
  local first = outcome.first and math.max(0, started + outcome.first - who.created) or -1
  call('RPUSH', K.ledger, cjson.encode({
    request, now, who.account, who.key, job.model, failure and failure.status or 200, failure and failure.code or '',
    who.cache, math.max(0, started - who.created), first, now - who.created, outcome.ms or now - started,
    outcome.prompt, outcome.completion, outcome.cached, outcome.first or 0, outcome.reuse or '', job.backend or '',
  }))
end
