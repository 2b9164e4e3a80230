#!lua flags=allow-oom
-- A job's engine has been silent for suspiciously long. If the job can move to a ready backend, the worker is to stop
-- it as failed. Otherwise it goes on waiting, and the stall counts against its backend meanwhile.
-- Arguments: job, fencing_token, detail (for the operator), continues (whether its reply could go on elsewhere).
-- Result: move.
local script = require('store.script')
local backends = require('scheduler.backends')
local jobs = require('scheduler.jobs')
local retries = require('scheduler.retries')

local args = script.args()
local job, fencing_token = jobs.load(args.job)
if fencing_token ~= args.fencing_token then return script.result({ move = false }) end
local others = backends.fit_for({ route = job.route, unfit = job.unfit .. job.backend }, 'ready')
local move = #others > 0 and retries.could_move(job, args.continues)
if not move then
  backends.strike(job)
  backends.note_error(job.backend, args.detail)
end
return script.result({ move = move })
