#!lua flags=allow-oom
-- A reload has changed some model's backends. Moves one page of the waiting jobs to the queues of their new routes.
-- Arguments: cursor (ZSCAN's).
-- Result: cursor, the next.
local script = require('store.script')
local backends = require('scheduler.backends')
local dispatch = require('scheduler.dispatch')
local jobs = require('scheduler.jobs')
local states = require('scheduler.states')

local cursor, page = unpack(redis.call('ZSCAN', K.waiting, script.args().cursor, 'COUNT', 200))
for i = 1, #page, 2 do
  local job = jobs.load(page[i])
  local route = backends.route_of(job.model)
  if route ~= '' and route ~= job.route then states.move(job, job.priority) end
end
dispatch.all()
return script.result({ cursor = cursor })
