#!lua flags=allow-oom
-- Adds a piece to a running job's event log and one to its journal, in one step.
-- Arguments: job, fencing_token, journal_piece (a blob), events (a blob: all since the log's last piece, if any).
local event_log = require('store.event_log')
local script = require('store.script')
local jobs = require('scheduler.jobs')
local parts = require('scheduler.parts')
local call = redis.call

local args = script.args()
local job, fencing_token = jobs.load(args.job)
if fencing_token ~= args.fencing_token then return end
call('RPUSH', K.journal .. fencing_token, script.blob(args.journal_piece))
if not args.events then return end

local root, piece = parts.root_of(job), script.blob(args.events)
if not root.log then event_log.hold(root.id) end
root.log = { name = root.id, pieces = call('RPUSH', K.event_log .. root.id, piece) }
root.log_bytes, job.logged = (root.log_bytes or 0) + #piece, true
call('DEL', K.job_events .. root.id)
jobs.save(job)
if root ~= job then jobs.save(root) end
