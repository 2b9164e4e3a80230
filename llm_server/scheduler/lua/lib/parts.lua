-- Accounting: the parts of a job whose choices are spread over several slots.
-- A part is a job of its own for a range of those choices. It is scheduled, paused and retried like any other. The
-- requests, the reservation, the payload and the event log stay with the root, which keeps the first range.
local jobs = require('scheduler.jobs')
local parts = {}

local INHERITED = {
  'request', 'account', 'key', 'model', 'pool', 'route', 'unfit', 'embeds', 'priority', 'weight', 'slack',
  'max_running', 'batch', 'created', 'arrival', 'choices_step', 'payload_pieces', 'unpausable',
  'team', 'team_weight', 'user',
}
local SUMMED = { 'ran_ms', 'pauses', 'paused_ms', 'resume_ms' }

function parts.is_split(job) return job.root ~= nil or job.parts ~= nil end

function parts.root_of(job) return job.root and jobs.load(job.root) or job end

-- The root and its parts, as far as they have work left.
function parts.unfinished(root)
  local found = {}
  for i, id in ipairs(root.parts or { root.id }) do found[i] = jobs.load(id) end
  return found
end

-- Takes the job's last `count` choices from it. Returns a new job for them.
function parts.split_off(job, count)
  local root, share = parts.root_of(job), count / job.choices_left
  root.parts, root.parts_made, root.whole_only = root.parts or { root.id }, (root.parts_made or 0) + 1, true
  local part = {
    id = root.id .. '-' .. root.parts_made, root = root.id, prefixes = '', reserved = 0, per_minute = 0, per_day = 0,
    prompt = math.ceil(job.prompt * share), output = math.ceil(job.output * share),
    choices_start = job.choices_end - count, choices_end = job.choices_end, choices_left = count,
  }
  for _, field in ipairs(INHERITED) do part[field] = job[field] end
  job.choices_end, job.choices_left = part.choices_start, job.choices_left - count
  job.prompt, job.output = job.prompt - part.prompt, job.output - part.output
  table.insert(root.parts, part.id)
  jobs.save(part, 'root', root.id, 'shared', root.share and 1 or 0)
  jobs.save(job)
  if root ~= job then jobs.save(root) end
  return part
end

-- Adds what a part, or the root itself, has ended with to the root. Returns the root.
function parts.collect(job, failure, outcome)
  local root = parts.root_of(job)
  local total = root.total or { prompt = 0, completion = 0, cached = 0 }
  for field, sum in pairs(total) do total[field] = sum + outcome[field] end
  root.total, root.failure = total, root.failure or failure
  if job == root then
    root.first = root.first or outcome.first
  else
    for _, field in ipairs(SUMMED) do root[field] = (root[field] or 0) + (job[field] or 0) end
  end
  for i, id in ipairs(root.parts) do
    if id == job.id then table.remove(root.parts, i) end
  end
  return root
end

-- The last event of the whole reply, which no part's worker can write.
function parts.done_event(root)
  return string.format(CONST.DONE_EVENT, root.total.prompt, root.total.completion, root.total.cached)
end

return parts
