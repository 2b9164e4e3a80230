-- Redis's clock, so that machines need not agree on the time. All times are in milliseconds.
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- How long a lease lasts unless it is renewed. LEASE_SECONDS in leases.py is the same.
local LEASE = 8000
