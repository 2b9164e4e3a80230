-- Policy: how warily a worker should watch a job on its backend. See Caution in scheduler/leases.py.
local backends = require('scheduler.backends')
local job_stats = require('scheduler.job_stats')
local caution = {}

local STALL_MS = 10000 -- the shortest silence of an engine that counts as a stall
local UNMEASURED_READ_MS = 50 -- for each prompt token; as slow as a large model on a CPU
local UNMEASURED_HOLD_BACK_MS = 500

function caution.for_job(job)
  local record, read_ms = backends.record(job.backend), job_stats.ms_per_token(job.backend)
  -- Each failed trial doubles the allowance, so an engine that is only slow to start gets through in the end.
  local stall_ms = (STALL_MS + 3 * job_stats.longest_silence(job.backend)) * 2 ^ math.min(record.failed_trials, 10)
  local result = { stall_ms = stall_ms, read_ms = read_ms and 10 * read_ms or UNMEASURED_READ_MS }
  local has_alternative = string.find(job.route or '', ',', 1, true)
  if has_alternative and record.strikes > 0 then
    result.hold_back_ms = 2 * stall_ms
  elseif has_alternative and not read_ms then
    result.hold_back_ms = UNMEASURED_HOLD_BACK_MS
  end
  return result
end

return caution
