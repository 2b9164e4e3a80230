-- Policy: which of the free slots a job gets. Nothing here changes anything.
local now = require('store.clock').now
local backends = require('scheduler.backends')
local job_stats = require('scheduler.job_stats')
local prefill = require('scheduler.prefill')
local prefix_index = require('scheduler.prefix_index')
local slot_cache = require('scheduler.slot_cache')
local slots = require('scheduler.slots')
local placement = {}

-- The fewest reused tokens that are worth evicting a longer prompt for, or bending fair order.
placement.WORTH = 256
local SLOTS, SLOTS_IF_SHORT = 64, 8 -- how many of a backend's free slots are searched for a prefix
-- Measured speeds are rough, so backends within this factor and margin of the soonest count as equally soon.
local AS_SOON_FACTOR, AS_SOON_MS = 2, 20
local WARM_TOKENS, WARM_MS = 100, 500 -- a wider margin for a backend that holds so much of the prompt
-- Backends that are equally fast are compared in tokens. A prompt that is read again also delays all that follow it,
-- so a reused token is worth several that the job would have to wait behind. A full backend counts as so many.
local REUSE_WEIGHT, FULL_LOAD_TOKENS = 16, 4096
-- A backend's prefixes attract nothing while it has more than this many times the mean load, and so many jobs more.
local OVERLOAD_FACTOR, OVERLOAD_JOBS = 1.5, 4
local LEAST_SAVING_MS = 200 -- that is worth leaving a slot free for

-- The free slots worth considering on these backends. `prompt_tokens` is given if they are for one known job.
function placement.candidate_slots(usable, prompt_tokens)
  local free = slots.free(usable, prompt_tokens and prompt_tokens < placement.WORTH and SLOTS_IF_SHORT or SLOTS)
  for _, slot in ipairs(free) do slot.tokens = slot_cache.tokens(slot.cache) end
  return free
end

-- Whether `slot` is on a less loaded backend than `best` or, at equal load, is lower in the field `tiebreak`.
local function beats(slot, best, tiebreak)
  return not best or slot.load < best.load or (slot.load == best.load and slot[tiebreak] < best[tiebreak])
end

-- The slot that holds the most of the job's prompt, and how many tokens that is.
-- If none holds any, it is the slot that has been idle longest on the least loaded backend.
function placement.warmest(job, free)
  local best
  local paused = job.paused_prefix -- a Prefix, which ends with the reply so far
  local prefixes = paused and paused[1] .. ':' .. paused[2] .. ' ' .. job.prefixes or job.prefixes
  for digest, tokens in string.gmatch(prefixes, '(%w+):(%d+)') do
    tokens = tonumber(tokens)
    for _, slot in ipairs(free) do
      local worth_evicting = tokens >= placement.WORTH or tokens * 2 >= slot.tokens
      if worth_evicting and slot_cache.has_prefix(slot.cache, digest) and beats(slot, best, 'tokens') then
        best = slot
      end
    end
    if best then return best, tokens end
  end
  for _, slot in ipairs(free) do
    if beats(slot, best, 'since') then best = slot end
  end
  return best, 0
end

-- Lower goes first: a trial that is due, then backends without strikes. A job that has failed before is no trial.
local function rank(job, backend)
  if backends.record(backend).strikes == 0 then return 1 end
  return not job.failures and backends.trial_is_due(backend) and 0 or 2
end

-- An offer for each backend of the best rank: its warmest slot, how much of the prompt that or the engine holds,
-- the tokens that it has to read first, and how long the job would take there: `ms` for its own work, and `cold_ms`
-- if it also had to wait for those tokens and read all its prompt.
local function offers_for(job, free)
  local by_backend, ranks, best_rank, offers = {}, {}, math.huge, {}
  for _, slot in ipairs(free) do
    by_backend[slot.backend] = by_backend[slot.backend] or {}
    table.insert(by_backend[slot.backend], slot)
    ranks[slot.backend] = ranks[slot.backend] or rank(job, slot.backend)
    best_rank = math.min(best_rank, ranks[slot.backend])
  end
  local output = math.min(job.output, job_stats.typical(job.account, job.pool).output)
  for _, first in ipairs(free) do
    local its_slots = by_backend[first.backend]
    if first == its_slots[1] and ranks[first.backend] == best_rank then
      local slot, reused = placement.warmest(job, its_slots)
      local speeds, backlog = job_stats, prefill.backlog(slot.backend)
      if prefix_index.covers(job) then
        speeds, reused = prefill, math.max(reused, prefix_index.match(job, slot.backend).tokens)
      end
      -- A backend that has not been measured seems instant, so it gets a job and is measured.
      local read_ms, write_ms = speeds.ms_per_token(slot.backend)
      local cold_ms = (backlog + job.prompt) * (read_ms or 0) + output * (write_ms or 0)
      local ms = math.max(0, job.prompt - reused) * (read_ms or 0) + output * (write_ms or 0)
      offers[#offers + 1] = { slot = slot, reused = reused, backlog = backlog, ms = ms, cold_ms = cold_ms }
    end
  end
  return offers
end

local function slot_count(backend) return tonumber(redis.call('HGET', K.backend .. backend, 'slots')) end

-- Weighs what each offer would reuse against the work that its backend has already.
local function best_for_long_prompt(job, offers)
  local _, popular = prefix_index.best_match(job, backends.usable_for(job))
  local mean_load, best = 0, nil
  for _, offer in ipairs(offers) do mean_load = mean_load + offer.slot.load / #offers end
  for _, offer in ipairs(offers) do
    local slot, record = offer.slot, prefix_index.record(offer.slot.backend)
    local excess = slot.load - OVERLOAD_FACTOR * mean_load
    local attracts = not popular and (excess <= 0 or excess * slot_count(slot.backend) <= OVERLOAD_JOBS)
    offer.cost = offer.backlog + slot.load * FULL_LOAD_TOKENS - (attracts and REUSE_WEIGHT * offer.reused or 0)
    offer.last_used = record.last_used
    if not best or offer.cost < best.cost or (offer.cost == best.cost and offer.last_used < best.last_used) then
      best = offer
    end
  end
  return best.slot, best.reused
end

-- Returns the slot, and how many tokens of the job's prompt it or its engine holds.
function placement.best_slot(job, free)
  if free[1].backend == free[#free].backend and not prefix_index.covers(job) then
    return placement.warmest(job, free)
  end
  local offers, soonest, as_soon, its_slots = offers_for(job, free), math.huge, {}, {}
  for _, offer in ipairs(offers) do soonest = math.min(soonest, offer.cold_ms) end
  for _, offer in ipairs(offers) do
    if offer.ms <= soonest * AS_SOON_FACTOR + (offer.reused >= WARM_TOKENS and WARM_MS or AS_SOON_MS) then
      as_soon[#as_soon + 1], its_slots[#its_slots + 1] = offer, offer.slot
    end
  end
  if prefix_index.covers(job) then return best_for_long_prompt(job, as_soon) end
  return placement.warmest(job, its_slots)
end

-- If a backend with no free slot holds much more of the job's prompt than those of `free`, returns that backend
-- and how many tokens more.
function placement.better_elsewhere(job, free)
  if not prefix_index.covers(job) then return nil end
  local best, popular = prefix_index.best_match(job, backends.fit_for(job, 'ready'))
  local here = 0
  for _, slot in ipairs(free) do here = math.max(here, prefix_index.match(job, slot.backend).tokens) end
  if popular or best.tokens - here < math.max(placement.WORTH, job.prompt / 4) then return nil end
  return best.backend, best.tokens - here
end

-- Whether the job gets its first token sooner by leaving the `free` slots, to wait for the backend with its prefix.
-- It never waits longer than reading that again would take, and only for an engine that has shown that it reuses.
function placement.should_wait(job, free)
  local backend, tokens = placement.better_elsewhere(job, free)
  local record = backend and prefix_index.record(backend)
  if not record or not record.reports_cached then return false end
  local saving_ms = tokens * (prefill.ms_per_token(backend) or 0)
  local slot_frees_ms = job_stats.typical('', job.pool).ms / slot_count(backend)
  return saving_ms >= LEAST_SAVING_MS and now - (job.created or now) + slot_frees_ms < saving_ms
end

return placement
