-- What each slot's last job left in the engine's KV cache, as "scope tokens digest digest ..." (SlotCache in
-- scheduler/leases.py). An empty text means that nobody knows.
--
-- One quirk of an engine is handled here and nowhere else: llama.cpp runs an embedding in whichever slot is idle,
-- not in the one that it was leased. So nothing is known of any slot of a backend that an embedding has run on.
local now = require('store.clock').now
local jobs = require('scheduler.jobs')
local prefix_index = require('scheduler.prefix_index')
local call = redis.call
local slot_cache = {}

function slot_cache.tokens(cache) return tonumber(string.match(cache, '^%w+ (%d+)')) or 0 end

function slot_cache.has_prefix(cache, digest) return string.find(cache, digest, 1, true) ~= nil end

-- The engine has lost all that it had cached.
function slot_cache.clear(backend)
  call('DEL', K.slot_caches .. backend)
  prefix_index.clear(backend)
end

local function undisturbed(job)
  local row = call('HMGET', K.backend .. job.backend, 'embedding', 'embedded_at')
  return (tonumber(row[1]) or 0) == 0 and (tonumber(row[2]) or 0) < job.started
end

-- The job, if its slot can hold nothing but what the job put there. Otherwise nil.
function slot_cache.undisturbed_job(id, fencing_token)
  local job, current_token = jobs.load(id)
  if current_token == fencing_token and undisturbed(job) then return job end
end

function slot_cache.on_acquire(job)
  if not job.embeds then return end
  call('HINCRBY', K.backend .. job.backend, 'embedding', 1)
  call('DEL', K.slot_caches .. job.backend)
end

-- `cache` is what the job left in its slot, or nil to leave the slot's entry as it is.
function slot_cache.on_release(job, cache)
  if job.embeds then
    call('HINCRBY', K.backend .. job.backend, 'embedding', -1)
    call('HSET', K.backend .. job.backend, 'embedded_at', now)
  end
  if cache then call('HSET', K.slot_caches .. job.backend, job.slot, undisturbed(job) and cache or '') end
end

return slot_cache
