-- A time series is one hash of counters for each step of time. A span is a Span (aggregation.py).
local series = {}

function series.key(span, start) return K.series .. span.step .. ':' .. start end

-- Let the step that begins at `start` expire once it has scrolled out of its span.
function series.set_expiry(span, start)
  redis.call('PEXPIREAT', series.key(span, start), start + span.step * (span.points + 1))
end

return series
