-- The response cache: bounded in entries, bytes and age, evicting the least recently used.
--include ledger
-- Returns the bytes that it freed.
local function forget(entry)
  local size = call('HGET', K.cache_sizes, entry)
  if not size then return 0 end
  call('DEL', K.cached .. entry)
  call('ZREM', K.cache_used, entry)
  call('ZREM', K.cache_expiry, entry)
  call('HDEL', K.cache_sizes, entry)
  if call('HINCRBY', K.cache_sizes, 'total', -size) == 0 then call('DEL', K.cache_sizes) end
  return size
end

local function touch(entry) call('ZADD', K.cache_used, now + clock[2] % 1000 / 1000, entry) end

-- An entry's events, if it is there and they are the `expected` ones, should any be. That ends the request.
local function replay(request, account, key, entry, model, expected)
  local row = call('HMGET', K.cached .. entry, 'events', 'prompt', 'completion', 'cached', 'ms')
  if not row[1] or (expected and row[1] ~= expected) then return end
  touch(entry)
  record(request, { account = account, key = key, created = now, cache = 'hit' }, { model = model }, nil, {
    prompt = tonumber(row[2]), completion = tonumber(row[3]), cached = tonumber(row[4]), ms = tonumber(row[5]), first = 0,
  })
  return row[1]
end

local function remember(job, events, outcome)
  local entry, bounds = job.entry, job.store
  if #events > bounds.max_bytes then return end
  forget(entry)
  call('HSET', K.cached .. entry, 'events', events, 'account', job.account,
    'prompt', outcome.prompt, 'completion', outcome.completion, 'cached', outcome.cached, 'ms', now - job.started)
  call('PEXPIRE', K.cached .. entry, bounds.ttl)
  call('ZADD', K.cache_expiry, now + bounds.ttl, entry)
  call('HSET', K.cache_sizes, entry, #events)
  touch(entry)
  local bytes, entries = call('HINCRBY', K.cache_sizes, 'total', #events), call('ZCARD', K.cache_used)
  while entries > bounds.max_entries or bytes > bounds.max_bytes do
    bytes, entries = bytes - forget(call('ZRANGE', K.cache_used, 0, 0)[1]), entries - 1
  end
end
