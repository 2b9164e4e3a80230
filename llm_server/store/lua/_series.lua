-- A series is one hash of counters for each step of time. A span is {step, points}, as in folding.py.
--include base
local function step_key(span, start) return K.series .. span[1] .. ':' .. start end

local function keep_step(span, start) call('PEXPIREAT', step_key(span, start), start + span[1] * (span[2] + 1)) end
