-- Accounting: which backend has lately read which prefix, by digests alone. Kept for models with several backends.
--
-- An engine drops what it has used least recently. So each backend has a clock that counts the tokens put into its
-- cache, and a prefix's age is how far that has moved since it was last used. The horizon is the age beyond which the
-- engine has been seen to forget. It is learnt from the `cached_tokens` that the engine reports, if it reports any.
local now = require('store.clock').precise
local prefill = require('scheduler.prefill')
local call = redis.call
local prefix_index = {}

prefix_index.SHORTEST = 256 -- tokens; a shorter prefix is read again sooner than it is looked up
local MOST_PREFIXES, MOST_POPULAR = 50000, 1000 -- of each backend, in about 5 MB; and of each pool
local KEEP_MS, POPULAR_MS = 86400000, 3600000
local DOUBTED = 0.125 -- what a prefix beyond the horizon counts for, so that a horizon that is too near is corrected
local POPULAR = 3 -- a prefix is worth a second copy once so many times its length has followed it
local records, matches = {}, {} -- read once in each script

-- Returns {clock, horizon, reports_cached, last_used}.
function prefix_index.record(backend)
  if not records[backend] then
    local row = call('HMGET', K.backend .. backend, 'clock', 'horizon', 'reports_cached', 'last_used')
    records[backend] = {
      clock = tonumber(row[1]) or 0, horizon = tonumber(row[2]) or math.huge, reports_cached = row[3] and true,
      last_used = tonumber(row[4]) or 0,
    }
  end
  return records[backend]
end

function prefix_index.covers(job)
  return job.prompt >= prefix_index.SHORTEST and string.find(job.route or '', ',', 1, true) ~= nil
end

local function prefixes_of(job)
  local digests, sizes = {}, {}
  for digest, tokens in string.gmatch(job.prefixes, '(%w+):(%d+)') do
    if tonumber(tokens) < prefix_index.SHORTEST then break end
    digests[#digests + 1], sizes[#sizes + 1] = digest, tonumber(tokens)
  end
  return digests, sizes
end

local function look_up(job, backend)
  local digests, sizes = prefixes_of(job)
  local record, match = prefix_index.record(backend), { tokens = 0, backend = backend }
  for i, used in ipairs(digests[1] and call('ZMSCORE', K.prefix_index .. backend, unpack(digests)) or {}) do
    if used then
      local share, age = sizes[i] / sizes[1], record.clock - used
      local tokens = job.prompt * share * (age <= record.horizon and 1 or DOUBTED)
      match.share, match.age = match.share or share, match.age or age
      if tokens > match.tokens then match.tokens, match.digest = tokens, digests[i] end
      if age <= record.horizon then break end
    end
  end
  return match
end

-- Returns {backend, tokens, digest}: how much of the job's prompt the backend probably holds, and as which prefix.
function prefix_index.match(job, backend)
  local name = backend .. job.id
  matches[name] = matches[name] or look_up(job, backend)
  return matches[name]
end

-- The best match on these backends, and whether it is so popular that another backend should read it too.
function prefix_index.best_match(job, backends)
  local best = { tokens = 0 }
  for _, backend in ipairs(backends) do
    local match = prefix_index.match(job, backend)
    if match.tokens > best.tokens then best = match end
  end
  if best.digest and best.popular == nil then
    best.popular = (tonumber(call('ZSCORE', K.popular_prefixes .. job.pool, best.digest)) or 0) >= POPULAR * best.tokens
  end
  return best, best.popular
end

-- A prefix earns the new tokens that follow it, and spends them on each copy.
local function note_popularity(job, backends, held, new_tokens)
  local best, popular = prefix_index.best_match(job, backends)
  local copied = held < best.tokens
  if not best.digest or (copied and not popular) then return end
  local key = K.popular_prefixes .. job.pool
  call('ZINCRBY', key, copied and -POPULAR * best.tokens or new_tokens, best.digest)
  call('ZREMRANGEBYRANK', key, 0, -MOST_POPULAR - 1)
  call('PEXPIRE', key, POPULAR_MS, 'NX')
end

-- The job has been leased one of `backends`, where it will probably write `output` tokens.
function prefix_index.add(job, backends, output)
  local record, match = prefix_index.record(job.backend), prefix_index.match(job, job.backend)
  local unread, key = job.prompt - match.tokens, K.prefix_index .. job.backend
  note_popularity(job, backends, match.tokens, unread + output)
  job.match = match.share and { share = match.share, age = match.age }
  record.clock, record.last_used = math.ceil(record.clock + unread + output), now
  call('HSET', K.backend .. job.backend, 'clock', record.clock, 'last_used', now)
  prefill.add(job, unread)
  local entries = {}
  for i, digest in ipairs((prefixes_of(job))) do entries[2 * i - 1], entries[2 * i] = record.clock, digest end
  matches = {}
  if not entries[1] then return end
  call('ZADD', key, unpack(entries))
  call('ZREMRANGEBYRANK', key, 0, -MOST_PREFIXES - 1)
  call('PEXPIRE', key, KEEP_MS)
end

local function set(backend, field, value)
  prefix_index.record(backend)[field] = value
  call('HSET', K.backend .. backend, field, value)
end

local function correct_horizon(job, outcome)
  local horizon, match = prefix_index.record(job.backend).horizon, job.match
  local hit = outcome.cached >= outcome.prompt * match.share / 2
  if hit and match.age > horizon then
    set(job.backend, 'horizon', match.age)
  elseif not hit and match.age < horizon then
    -- One miss may have another cause, such as a date in the template, so it moves the horizon only half way.
    set(job.backend, 'horizon', horizon == math.huge and 2 * match.age or (horizon + match.age) / 2)
  end
end

-- Learns from a job of one prompt that has run to its end without a pause.
function prefix_index.learn(job, outcome)
  local record, unread = prefix_index.record(job.backend), outcome.prompt - outcome.cached
  if outcome.cached > 0 and not record.reports_cached then set(job.backend, 'reports_cached', 1) end
  if job.match and record.reports_cached then correct_horizon(job, outcome) end
  local mostly_read = record.reports_cached or not job.match or job.match.share < 0.25
  if outcome.first then prefill.learn(job, outcome, mostly_read and unread >= prefix_index.SHORTEST and unread) end
end

function prefix_index.clear(backend)
  call('UNLINK', K.prefix_index .. backend)
  matches = {}
end

return prefix_index
