-- Accounting: which job holds which slot of a backend, and until when.
local clock = require('store.clock')
local call = redis.call
local slots = {}

local function exists(backend, number)
  return tonumber(number) < (tonumber(call('HGET', K.backend .. backend, 'slots')) or 0)
end

-- Free slots of these backends: on each, the one that has been idle longest, and the `most` that were freed last.
-- A slot's `load` is the share of its backend's slots that are busy. Only the longest idle has a finite `since`.
function slots.free(backends, most)
  local found = {}
  for _, backend in ipairs(backends) do
    local oldest = call('ZRANGE', K.free .. backend, 0, 0, 'WITHSCORES')
    if oldest[1] then
      local numbers = call('ZRANGE', K.free .. backend, -most, -1)
      numbers[1] = oldest[1]
      local busy = #backends > 1 and call('HLEN', K.busy .. backend) or 0
      local load = busy > 0 and busy / (busy + call('ZCARD', K.free .. backend)) or 0
      for i, cache in ipairs(call('HMGET', K.slot_caches .. backend, unpack(numbers))) do
        local since = i == 1 and tonumber(oldest[2]) or math.huge
        found[#found + 1] = { backend = backend, number = numbers[i], load = load, since = since, cache = cache or '' }
      end
    end
  end
  return found
end

function slots.renew_lease(id) call('ZADD', K.leases, clock.now + CONST.LEASE_MS, id) end

function slots.acquire(job)
  call('ZREM', K.free .. job.backend, job.slot)
  call('HSET', K.busy .. job.backend, job.slot, job.id)
  slots.renew_lease(job.id)
end

-- Returns whether the slot is free now. It is not if its backend has come back with fewer slots.
function slots.release(job)
  call('ZREM', K.leases, job.id)
  call('HDEL', K.busy .. job.backend, job.slot)
  if not exists(job.backend, job.slot) then return false end
  call('ZADD', K.free .. job.backend, clock.precise, job.slot)
  return true
end

-- Puts a slot among the free ones as if long idle, unless a job holds it or the backend no longer has it.
function slots.put_in_service(backend, number)
  if not exists(backend, number) then
    call('ZREM', K.free .. backend, number)
  elseif call('HEXISTS', K.busy .. backend, number) == 0 then
    call('ZADD', K.free .. backend, 'NX', number, number)
  end
end

function slots.resize(backend, count)
  local before = tonumber(call('HGET', K.backend .. backend, 'slots')) or 0
  call('HSET', K.backend .. backend, 'slots', count)
  for number = 0, math.max(count, before) - 1 do slots.put_in_service(backend, number) end
end

return slots
