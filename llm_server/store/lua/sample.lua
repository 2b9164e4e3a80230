#!lua flags=allow-oom
-- Note the state of the queue in each series. An idle server writes nothing.
-- ARGV: JSON of the spans; the estimated wait.
-- Result: the length of the ledger.
--include series
local waiting, running = call('ZCARD', K.waiting), call('ZCARD', K.leases)
if waiting + running > 0 then
  -- A sample stands for the time since any process took the last one.
  local elapsed = math.max(0, now - (call('SET', K.series .. 'sampled', now, 'PX', 1500, 'GET') or now - 1000))
  for _, span in ipairs(cjson.decode(ARGV[1])) do
    local start = now - now % span[1]
    local key, inside = step_key(span, start), math.min(elapsed, now - start)
    local peaks = call('HMGET', key, 'peak_waiting', 'peak_estimate_ms')
    call('HSET', key, 'peak_waiting', math.max(waiting, peaks[1] or 0), 'peak_estimate_ms', math.max(ARGV[2], peaks[2] or 0))
    call('HINCRBY', key, 'busy_ms', running * inside)
    keep_step(span, start)
    if inside < elapsed then
      call('HINCRBY', step_key(span, start - span[1]), 'busy_ms', running * (elapsed - inside))
      keep_step(span, start - span[1])
    end
  end
end
return call('LLEN', K.ledger)
