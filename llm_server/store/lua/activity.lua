#!lua flags=no-writes
-- Who runs and who waits.
-- ARGV: how many waiting jobs to list; how many of each pool's deepest accounts; the pools.
-- Result: {jobs waiting, {Job (activity.py) as JSON, ...}, {account, its jobs waiting, ...}}
--include lanes
local jobs, accounts = {}, {}

local function list(ids)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    local placed = job.state ~= 'waiting'
    jobs[#jobs + 1] = cjson.encode({
      id = id, request = job.request, account = job.account, key = job.key, model = job.model,
      batch = job.batch or false, prompt_tokens = job.prompt, clients = call('HLEN', K.waiters .. id),
      waited_seconds = ((placed and job.started or now) - job.created) / 1000,
      running_seconds = placed and (now - job.started) / 1000 or nil,
      backend = placed and job.backend or nil, slot = placed and tonumber(job.slot) or nil,
    })
  end
end

list(call('ZRANGE', K.leases, 0, -1))
list(call('ZRANGEBYSCORE', K.waiting, '-inf', '+inf', 'LIMIT', 0, ARGV[1]))
for i = 3, #ARGV do
  for _, account in ipairs(call('ZREVRANGE', K.depth .. ARGV[i], 0, ARGV[2] - 1)) do
    accounts[#accounts + 1], accounts[#accounts + 2] = account, tonumber(call('HGET', K.load .. account, 'waiting'))
  end
end
return { call('ZCARD', K.waiting), jobs, accounts }
