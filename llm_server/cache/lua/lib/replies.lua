-- The response cache: bounded in entries, bytes and age, evicting the least recently used.
-- An entry has a reply's last events, and holds the event log of its job if there was one.
local clock = require('store.clock')
local event_log = require('store.event_log')
local ledger = require('usage.ledger')
local call, now = redis.call, clock.now
local replies = {}

-- Returns the bytes that it freed.
function replies.delete(entry)
  local size = call('HGET', K.cache_sizes, entry)
  if not size then return 0 end
  local log = call('HGET', K.cache_logs, entry) -- kept apart from the entry, which may have expired already
  if log then
    call('HDEL', K.cache_logs, entry)
    event_log.release(log)
  end
  call('DEL', K.cached .. entry)
  call('ZREM', K.cache_used, entry)
  call('ZREM', K.cache_expiry, entry)
  call('HDEL', K.cache_sizes, entry)
  if call('HINCRBY', K.cache_sizes, 'total', -size) == 0 then call('DEL', K.cache_sizes) end
  return size
end

-- If the cache has the job's entry, records the request as answered, and returns the last events and any EventLog.
function replies.replay(job, requester)
  local events, log, prompt, completion, cached, ms =
    unpack(call('HMGET', K.cached .. job.entry, 'events', 'log', 'prompt', 'completion', 'cached', 'ms'))
  if not events then return nil end
  call('ZADD', K.cache_used, clock.precise, job.entry)
  requester.cache = 'hit'
  ledger.record(job.request, requester, job, nil, {
    prompt = tonumber(prompt), completion = tonumber(completion), cached = tonumber(cached), ms = tonumber(ms),
    first = 0,
  })
  return events, log and cjson.decode(log) or nil
end

function replies.store(job, events, outcome)
  local entry, bounds, size = job.entry, job.store, (job.log_bytes or 0) + #events
  if size > bounds.max_bytes then return end
  replies.delete(entry)
  call('HSET', K.cached .. entry, 'events', events, 'account', job.account,
    'prompt', outcome.prompt, 'completion', outcome.completion, 'cached', outcome.cached, 'ms', job.ran_ms)
  if job.log then
    call('HSET', K.cached .. entry, 'log', cjson.encode(job.log))
    call('HSET', K.cache_logs, entry, job.id)
    event_log.hold(job.id)
  end
  call('PEXPIRE', K.cached .. entry, bounds.ttl)
  call('ZADD', K.cache_expiry, now + bounds.ttl, entry)
  call('HSET', K.cache_sizes, entry, size)
  call('ZADD', K.cache_used, clock.precise, entry)
  local bytes, entries = call('HINCRBY', K.cache_sizes, 'total', size), call('ZCARD', K.cache_used)
  while entries > bounds.max_entries or bytes > bounds.max_bytes do
    bytes, entries = bytes - replies.delete(call('ZRANGE', K.cache_used, 0, 0)[1]), entries - 1
  end
end

return replies
