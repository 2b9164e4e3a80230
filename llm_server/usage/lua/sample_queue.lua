#!lua flags=allow-oom
-- Record the queue's length and the busy slots in each time series. An idle server writes nothing.
-- Arguments: spans, estimated_wait_ms.
-- Result: ledger_length.
local clock = require('store.clock')
local script = require('store.script')
local series = require('usage.series')
local args, now = script.args(), clock.now

local waiting, running = redis.call('ZCARD', K.waiting), redis.call('ZCARD', K.leases)
if waiting + running > 0 then
  -- A sample stands for the time since any process took the last one.
  local last_sampled = redis.call('SET', K.series .. 'sampled', now, 'PX', 1500, 'GET') or now - 1000
  local elapsed = math.max(0, now - last_sampled)
  for _, span in ipairs(args.spans) do
    local start = now - now % span.step
    local key, in_this_step = series.key(span, start), math.min(elapsed, now - start)
    local peak_waiting, peak_estimate = unpack(redis.call('HMGET', key, 'peak_waiting', 'peak_estimate_ms'))
    redis.call('HSET', key,
      'peak_waiting', math.max(waiting, peak_waiting or 0),
      'peak_estimate_ms', math.max(args.estimated_wait_ms, peak_estimate or 0))
    redis.call('HINCRBY', key, 'busy_ms', running * in_this_step)
    series.set_expiry(span, start)
    if in_this_step < elapsed then
      redis.call('HINCRBY', series.key(span, start - span.step), 'busy_ms', running * (elapsed - in_this_step))
      series.set_expiry(span, start - span.step)
    end
  end
end
return script.result({ ledger_length = redis.call('LLEN', K.ledger) })
