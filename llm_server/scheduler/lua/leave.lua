#!lua flags=allow-oom
-- Requests whose clients have gone stop waiting, and those that have read an event log let go of it.
-- Arguments: web (their process), requests.
local event_log = require('store.event_log')
local script = require('store.script')
local dispatch = require('scheduler.dispatch')
local failures = require('scheduler.failures')
local messages = require('scheduler.messages')
local requests = require('scheduler.requests')

local args = script.args()
for _, request in ipairs(args.requests) do
  event_log.remove_reader(args.web, request)
  local job = requests.leave_from(args.web, request, failures.CLIENT_LEFT)
  if job and job.slot then dispatch.after(job) end
end
messages.flush()
