-- Redis's clock, so that machines need not agree on the time. All times are in milliseconds.
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local LEASE = LEASE_SECONDS * 1000 -- the figure comes from connection.py
