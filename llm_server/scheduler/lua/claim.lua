#!lua flags=allow-oom
-- A worker takes the next jobs from a backend's RQ queue. It has just waited for one item of the wakeup list.
-- Arguments: backend, most (how many jobs), attempt (a name that is never used again).
-- Result: claims, each a _Claimed (leases.py).
local script = require('store.script')
local ledger = require('usage.ledger')
local caution = require('scheduler.caution')
local failures = require('scheduler.failures')
local jobs = require('scheduler.jobs')
local messages = require('scheduler.messages')
local parts = require('scheduler.parts')
local states = require('scheduler.states')
local call = redis.call

local args, claims, lost = script.args(), {}, {}
local ids = call('LPOP', K.rq_queue .. args.backend, args.most) or {}
if #ids > 1 then call('LPOP', K.wakeups .. args.backend, #ids - 1) end
for i, id in ipairs(ids) do
  local job, fencing_token = jobs.load(id), args.attempt .. i
  local data = call('HGET', K.job .. (job.root or id), 'data')
  local journal_pieces = states.start(job, fencing_token)
  if data and journal_pieces and (not job.root or call('HEXISTS', K.job .. id, 'root') == 1) then
    claims[#claims + 1] = {
      job = id, fencing_token = fencing_token, slot = tonumber(job.slot), data = script.attach(data),
      slot_cache = call('HGET', K.slot_caches .. args.backend, job.slot) or '', caution = caution.for_job(job),
      payload_pieces = job.payload_pieces, journal_pieces = journal_pieces, root = job.root or id,
      assignment = {
        choices_start = job.choices_start, choices_end = job.choices_end, is_part = parts.is_split(job),
        ran_ms = job.ran_ms, resume_ms = job.resume_ms, paused_prefix = job.paused_prefix,
      },
    }
  else
    lost[#lost + 1] = job
  end
end
-- These end last, since one takes its other parts with it. The next sweep hands their slots on.
for _, job in ipairs(lost) do states.finalize(job, failures.JOB_LOST, ledger.NO_USAGE) end
messages.flush()
return script.result({ claims = claims })
