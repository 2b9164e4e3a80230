-- Accounting: the payloads in Redis, and how many bytes of them each account has.
-- A small payload comes with admit.lua. For a large one, admit.lua begins an upload, upload.lua adds its pieces,
-- and admit.lua runs again. Its bytes count from the start of the upload, which ends with its request.
local call = redis.call
local payloads = {}

-- Batch lines are counted apart, so that an account's batches never crowd out its other requests.
local function counter_of(job) return (job.batch and 'batch|' or 'direct|') .. job.account end

local function count(counter, bytes)
  if call('HINCRBY', K.queued_bytes, counter, bytes) == 0 then call('HDEL', K.queued_bytes, counter) end
end

-- An account with nothing queued has room for a payload of any size.
function payloads.fits(job, max_bytes)
  local queued = call('HGET', K.queued_bytes, counter_of(job))
  return not queued or queued + job.bytes <= max_bytes
end

function payloads.add(job) count(counter_of(job), job.bytes) end

function payloads.remove(job)
  count(counter_of(job), -job.bytes)
  if job.payload_pieces then call('UNLINK', K.payload .. job.id) end
end

function payloads.begin_upload(job, web)
  payloads.add(job)
  call('HSET', K.upload .. job.id, 'counter', counter_of(job), 'bytes', job.bytes)
  call('HSET', K.web .. web, job.request, job.id)
end

-- Stops counting the upload, and leaves its pieces. Returns whether there was one.
function payloads.end_upload(id, web, request)
  local counter, bytes = unpack(call('HMGET', K.upload .. id, 'counter', 'bytes'))
  if not counter then return false end
  count(counter, -bytes)
  call('DEL', K.upload .. id)
  call('HDEL', K.web .. web, request)
  return true
end

-- Deletes an upload that did not become a job.
function payloads.discard(id, web, request)
  payloads.end_upload(id, web, request)
  call('UNLINK', K.payload .. id)
end

return payloads
