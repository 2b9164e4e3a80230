-- Accounting: the requests that wait on each job. Identical requests share one job, so there can be several.
-- A waiter is stored as 's' (it streams) or 'p', its web process in 16 characters, and a Requester (job.py) as
-- JSON. The path of each token needs only the first two, so the JSON is decoded on demand.
local call = redis.call
local waiters = {}

local function parse(request, stored)
  return { request = request, streams = string.byte(stored) == 115, web = string.sub(stored, 2, 17), stored = stored }
end

function waiters.requester(waiter) return cjson.decode(string.sub(waiter.stored, 18)) end

function waiters.add(job_id, request, web, streams, requester)
  call('HSET', K.waiters .. job_id, request, (streams and 's' or 'p') .. web .. cjson.encode(requester))
  call('HSET', K.web .. web, request, job_id)
end

function waiters.remove(job_id, waiter)
  call('HDEL', K.waiters .. job_id, waiter.request)
  call('HDEL', K.web .. waiter.web, waiter.request)
end

function waiters.find(job_id, request)
  local stored = call('HGET', K.waiters .. job_id, request)
  return stored and parse(request, stored)
end

function waiters.all(job_id)
  local row, found = call('HGETALL', K.waiters .. job_id), {}
  for i = 1, #row, 2 do found[#found + 1] = parse(row[i], row[i + 1]) end
  return found
end

function waiters.count(job_id) return call('HLEN', K.waiters .. job_id) end

return waiters
