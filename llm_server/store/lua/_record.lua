-- What accounts store: responses, files and batches. The start of an id says of which kind it is.
-- A record is a hash: version, account, size, the fields of its kind, and these where they apply:
--   listed    its owner can see it        parent  a record that it needs; holds counts those that need it
--   driver    the token of its lease      cancel  when its owner cancelled it
--   reserved  its size when it became active, which it is until its driver finishes it
--include base
local KINDS = {
  resp = { record = K.response, index = K.responses, totals = K.response_sizes, expiry = K.responses_expiry,
    active = K.responses_active, events = K.response_events },
  file = { record = K.file, index = K.files, totals = K.file_sizes, expiry = K.files_expiry },
  -- The results that a batch has so far count as its account's files.
  batch = { record = K.batch, index = K.batches, totals = K.file_sizes, expiry = K.batches_expiry,
    active = K.batches_active },
}
local erased = {} -- the ids whose records this script has deleted

local function kind_of(id) return KINDS[string.match(id, '^%a+')] end
local function key_of(id) return kind_of(id).record .. id end
local function drives(id, token) return call('HGET', key_of(id), 'driver') == token end

local function total(kind, account, field) return tonumber(call('HGET', kind.totals .. account, field)) or 0 end

local function tally(kind, account, field, step)
  if step ~= 0 and call('HINCRBY', kind.totals .. account, field, step) == 0 then
    call('HDEL', kind.totals .. account, field)
  end
end

local function resize(id, size)
  local row = call('HMGET', key_of(id), 'account', 'size')
  call('HSET', key_of(id), 'size', size)
  tally(kind_of(id), row[1], 'bytes', size - (tonumber(row[2]) or 0))
end

local function deactivate(id)
  local kind, row = kind_of(id), call('HMGET', key_of(id), 'account', 'reserved')
  if not row[2] then return end
  tally(kind, row[1], 'active', -1)
  tally(kind, row[1], 'reserved', -tonumber(row[2]))
  call('HDEL', key_of(id), 'driver', 'reserved', 'request')
  call('ZREM', kind.active, id)
end

-- Returns the record's parent if nothing keeps that any more.
local function let_go(id)
  local parent = call('HGET', key_of(id), 'parent')
  call('HDEL', key_of(id), 'parent')
  if not parent or call('EXISTS', key_of(parent)) == 0 then return nil end
  local unneeded = call('HINCRBY', key_of(parent), 'holds', -1) == 0
  return unneeded and call('HEXISTS', key_of(parent), 'listed') == 0 and parent
end

local function erase(id)
  while id do
    local parent = let_go(id)
    resize(id, 0)
    call('UNLINK', key_of(id))
    if kind_of(id).events then call('UNLINK', kind_of(id).events .. id) end
    erased[#erased + 1] = id
    id = parent
  end
end

-- Its owner no longer sees it. It is erased now, or else with the last record that needs it.
local function drop(id)
  local kind, row = kind_of(id), call('HMGET', key_of(id), 'account', 'holds')
  call('ZREM', kind.expiry, id)
  if not row[1] then return end
  deactivate(id)
  call('ZREM', kind.index .. row[1], id)
  call('HDEL', key_of(id), 'listed')
  if (tonumber(row[2]) or 0) == 0 then erase(id) end
end

local function lease(id, token)
  call('HSET', key_of(id), 'driver', token)
  call('ZADD', kind_of(id).active, now + LEASE, id)
end
