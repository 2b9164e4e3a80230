#!lua flags=no-writes
-- The size of the queue, and the wait for each model.
-- Arguments: routes.
-- Result: a _Queue (status.py).
local now = require('store.clock').now
local script = require('store.script')
local estimated_wait = require('scheduler.estimated_wait')
local jobs = require('scheduler.jobs')
local queues = require('scheduler.queues')
local call = redis.call

local wait_ms = estimated_wait.of_newcomers(script.args().routes)
local newest = call('ZRANGE', K.leases, -1, -1)[1]
return script.result({
  waiting = call('ZCARD', K.waiting), running = call('ZCARD', K.leases), wait_ms = wait_ms,
  paused = queues.count_paused(),
  workers = call('ZCOUNT', K.workers, now, '+inf'), newest_model = newest and jobs.load(newest).model,
})
