-- The saved states in one folder (a shelf, in shelves.py). A state's record is written before its file and
-- dropped before its file goes, so a file that has no record is never restored and can always be removed.
--include base
local dropped = {} -- the files that this step gave up

local function load_state(shelf, file)
  local json = call('HGET', K.state .. shelf, file)
  return json and cjson.decode(json), json
end

-- The index is in lexical order, so the first entry for a prefix is the smallest state that holds it.
local function index_entry(state, digest)
  return string.format('%s%s|%012d|%s', state.identity, digest, state.tokens, state.file)
end

local function files_holding(shelf, identity, digest, most)
  local start, files = identity .. digest, {}
  for i, entry in ipairs(call('ZRANGEBYLEX', K.state_owners .. shelf, '[' .. start .. '|', '(' .. start .. '}', 'LIMIT', 0, most)) do
    files[i] = string.match(entry, '[^|]*$')
  end
  return files
end

local function claim_of(shelf, state)
  return K.state_lock .. shelf .. ':' .. state.identity .. state.digests[#state.digests]
end

-- A file that is still being written is in the trash already, due when its writer must have given up.
local function drop(shelf, state)
  call('HDEL', K.state .. shelf, state.file)
  call('HINCRBY', K.state_sizes .. shelf, 'bytes', string.format('%d', 0 - state.bytes))
  if call('ZREM', K.states .. shelf, state.file) == 1 then
    for _, digest in ipairs(state.digests) do call('ZREM', K.state_owners .. shelf, index_entry(state, digest)) end
    call('ZADD', K.state_trash .. shelf, now, state.file)
    dropped[#dropped + 1] = state.file
  else
    call('DEL', claim_of(shelf, state))
  end
end

local function keep(shelf, state, json)
  call('HSET', K.state .. shelf, state.file, json)
  call('HINCRBY', K.state_sizes .. shelf, 'bytes', string.format('%d', state.bytes))
end

-- Drop the least recently used until the shelf is within these. Returns whether it now is.
local function shrink(shelf, files, bytes)
  while call('HLEN', K.state .. shelf) > files or (tonumber(call('HGET', K.state_sizes .. shelf, 'bytes')) or 0) > bytes do
    local oldest = call('ZRANGE', K.states .. shelf, 0, 0)[1]
    if not oldest then return false end
    drop(shelf, (load_state(shelf, oldest)))
  end
  return true
end

-- The job, if its slot can hold nothing but what it put there: it still has the lease, and no embedding,
-- which llama.cpp puts in any idle slot, has run on the backend since it started.
local function alone(id, holder)
  local row = call('HMGET', K.job .. id, 'holder', 'job')
  if row[1] ~= holder then return nil end
  local job = cjson.decode(row[2])
  local embeddings = call('HMGET', K.backend .. job.backend, 'embedding', 'embedded_at')
  if (tonumber(embeddings[1]) or 0) == 0 and (tonumber(embeddings[2]) or 0) < job.started then return job end
end

-- Whether a job may leave this state behind: what was erased must not come back from a job under way.
local function may_save(state, id, holder)
  local job, erased = alone(id, holder), K.state_lock .. 'erased:'
  if not job or (state.document ~= '' and call('EXISTS', erased .. 'document:' .. state.document) == 1) then return false end
  local kind = state.document ~= '' and 'documents:' or 'prompts:'
  for _, at in ipairs(call('MGET', erased .. kind, erased .. kind .. state.account)) do
    if at and tonumber(at) >= job.created then return false end
  end
  return true
end
