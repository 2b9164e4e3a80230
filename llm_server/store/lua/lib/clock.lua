-- Redis's clock, so that machines need not agree on the time. All times in Lua are in milliseconds.
local clock = {}
local time = redis.call('TIME')

clock.now = time[1] * 1000 + math.floor(time[2] / 1000)
clock.precise = clock.now + time[2] % 1000 / 1000 -- with a fraction, to put the events of one millisecond in order
clock.microseconds = time[1] .. string.format('%06d', time[2]) -- as text, since cjson keeps only 14 digits

return clock
