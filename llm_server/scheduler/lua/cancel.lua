#!lua flags=allow-oom
-- Ends requests on the operator's word.
-- Arguments: jobs (where to look), failure; to end only some of those jobs' requests, an account and perhaps a key.
-- Result: ended, how many requests.
local script = require('store.script')
local dispatch = require('scheduler.dispatch')
local jobs = require('scheduler.jobs')
local messages = require('scheduler.messages')
local parts = require('scheduler.parts')
local requests = require('scheduler.requests')
local waiters = require('scheduler.waiters')

local args, ended = script.args(), 0
for _, id in ipairs(args.jobs) do
  local part = jobs.load(id)
  local job = part and parts.root_of(part)
  for _, waiter in ipairs(job and waiters.all(job.id) or {}) do
    local requester = waiters.requester(waiter)
    if (not args.account or requester.account == args.account) and (not args.key or requester.key == args.key) then
      requests.leave(job, waiter, args.failure)
      ended = ended + 1
    end
  end
end
dispatch.all()
messages.flush()
return script.result({ ended = ended })
