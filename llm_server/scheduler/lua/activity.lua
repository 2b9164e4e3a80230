#!lua flags=no-writes
-- Who runs and who waits.
-- Arguments: pools, most_waiting (how many waiting jobs to list, and how many paused ones),
-- most_accounts (of each pool), only (further waiting jobs to list, by id).
-- Result: a _Listed (activity.py).
local now = require('store.clock').now
local script = require('store.script')
local jobs = require('scheduler.jobs')
local parts = require('scheduler.parts')
local queues = require('scheduler.queues')
local waiters = require('scheduler.waiters')
local call = redis.call

local args, listed, waiting_by_account = script.args(), {}, {}
local function list(id)
  local job = jobs.load(id)
  local root = parts.root_of(job)
  listed[#listed + 1] = {
    job = script.attach(cjson.encode(job)), clients = waiters.count(root.id), parts = root.parts and #root.parts or 1,
    began = root.began or (root.state ~= 'waiting' and root.started) or now,
  }
end

-- Paused jobs are read from their own queues, so that a long queue does not hide them.
local function list_paused(left)
  for _, queue in ipairs(queues.in_pool(nil)) do
    for _, id in ipairs(queue.paused and queues.ids(queue, left) or {}) do
      list(id)
      left = left - 1
    end
  end
end

for _, id in ipairs(call('ZRANGE', K.leases, 0, -1)) do list(id) end
for _, id in ipairs(call('ZRANGEBYSCORE', K.waiting, '-inf', '+inf', 'LIMIT', 0, args.most_waiting)) do
  if jobs.load(id).state ~= 'paused' then list(id) end
end
list_paused(args.most_waiting)
for _, id in ipairs(args.only) do
  if call('ZSCORE', K.waiting, id) then list(id) end
end
for _, pool in ipairs(args.pools) do
  for _, account in ipairs(call('ZREVRANGE', K.depth .. pool, 0, args.most_accounts - 1)) do
    waiting_by_account[account] = tonumber(call('HGET', K.account_load .. account, 'waiting'))
  end
end
return script.result({
  now = now, waiting = call('ZCARD', K.waiting), paused = queues.count_paused(),
  jobs = listed, waiting_by_account = waiting_by_account,
})
