--include forecast
-- How long a newcomer's request for a model would wait now, in milliseconds.
local function outlook(model, pool)
  local job = { id = '', account = '', model = model, pool = pool, priority = 0, unfit = '', weight = 1 }
  for _, backend in ipairs(backends_for(job)) do
    if call('EXISTS', K.free .. backend) == 1 then return 0 end
  end
  local _, wait = forecast(job)
  return wait
end
