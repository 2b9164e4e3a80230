#!lua flags=allow-oom
-- A worker's heartbeat: it is alive, renews the leases of its jobs, and says which of them could be paused.
-- Arguments: worker, record (its WorkerRecord, a blob; none if it is leaving), leases (each a Renewal, leases.py).
-- Result: an Orders (leases.py).
local now = require('store.clock').now
local script = require('store.script')
local backends = require('scheduler.backends')
local dispatch = require('scheduler.dispatch')
local fairness = require('scheduler.fairness')
local jobs = require('scheduler.jobs')
local preemption = require('scheduler.preemption')
local prefill = require('scheduler.prefill')
local queues = require('scheduler.queues')
local residents = require('scheduler.residents')
local slots = require('scheduler.slots')
local call = redis.call

local args, orders = script.args(), { stop = {}, pause = {} }
if args.record then
  call('ZADD', K.workers, now + CONST.LEASE_MS, args.worker)
  call('SET', K.worker .. args.worker, script.blob(args.record), 'PX', CONST.LEASE_MS)
else
  call('ZREM', K.workers, args.worker)
end

local function note_report(job, report)
  -- A job that does not stream has no other way to say that it has begun to write.
  local was_reading = job.backlog and not (job.reported and job.reported.completion > 0)
  if was_reading and report.completion > 0 then prefill.remove(job.id, job.backend) end
  fairness.charge_progress(job, fairness.cost(report.prompt - report.cached, report.completion))
  job.reported = { prompt = report.prompt, completion = report.completion, cached = report.cached }
  job.offer = report.offer
  call(job.offer and 'SADD' or 'SREM', K.pausable .. job.pool, job.id)
  jobs.save(job)
end

-- Whether the job should pause so that its model can be unloaded. It starts again only for a higher priority.
local function is_in_the_way(job)
  if not job.offer or backends.record(job.backend).phase ~= 'closing' then return false end
  if job.offer.kind ~= 'restart' then return true end
  local successor = residents.find(residents.find(job.backend).closed_for or '')
  return successor and (successor.priority or math.huge) > job.priority
end

-- Whether the job should pause for its own sake: to leave a drained backend, or to spread over idle slots.
local function is_better_elsewhere(job)
  if not job.offer or job.offer.kind == 'restart' then return false end
  if backends.state(job.backend) == 'draining' then return #backends.fit_for(job, 'ready') > 0 end
  return #dispatch.idle_slots_for(job, job.offer.choices_left - 1) > 0
end

local held = {}
for _, lease in ipairs(args.leases) do
  local current_token, cancelled = unpack(call('HMGET', K.job .. lease.job, 'holder', 'cancelled'))
  if current_token == lease.fencing_token then slots.renew_lease(lease.job) end
  if current_token ~= lease.fencing_token or cancelled then
    table.insert(orders.stop, lease.fencing_token)
  else
    held[lease.job] = lease.fencing_token
    local job = lease.report and jobs.load(lease.job)
    if job then note_report(job, lease.report) end
    if job and (is_in_the_way(job) or is_better_elsewhere(job)) then table.insert(orders.pause, lease.fencing_token) end
  end
end

local planned = {}
for _, queue in ipairs(next(held) and queues.in_pool(nil) or {}) do
  for id in pairs(planned[queue.pool] and {} or preemption.plan(queue.pool)) do
    if held[id] then table.insert(orders.pause, held[id]) end
  end
  planned[queue.pool] = true
end
return script.result(orders)
