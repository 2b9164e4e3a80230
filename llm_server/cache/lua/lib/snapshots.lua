-- The records of KV snapshots. `store` is the id of one folder of them (SnapshotStore, snapshot_store.py).
--
-- A snapshot's record is written before its file, and dropped before its file is removed. So a file that has
-- no record is never restored, and can always be removed. A record is first reserved, then committed.
local clock = require('store.clock')
local slot_cache = require('scheduler.slot_cache')

local snapshots = {}
snapshots.dropped = {} -- the files of the committed snapshots that this script has dropped, for Python to remove

-- Returns the Snapshot (snapshots.py) and its JSON, or false.
function snapshots.load(store, file)
  local json = redis.call('HGET', K.snapshots .. store, file)
  return json and cjson.decode(json), json
end

-- The digest of the longest prefix that the snapshot holds.
function snapshots.last_digest(snapshot) return snapshot.digests[#snapshot.digests] end

-- The index is in lexical order, so the first entry for a prefix is the smallest snapshot that holds it.
local function index_entry(snapshot, digest)
  return string.format('%s%s|%012d|%s', snapshot.identity, digest, snapshot.tokens, snapshot.file)
end

-- The files that hold a prefix, smallest first. A `limit` of -1 gives all of them.
function snapshots.files_holding(store, identity, digest, limit)
  local from, to = '[' .. identity .. digest .. '|', '(' .. identity .. digest .. '}' -- '}' follows '|'
  local files = {}
  for i, entry in ipairs(redis.call('ZRANGEBYLEX', K.snapshot_index .. store, from, to, 'LIMIT', 0, limit)) do
    files[i] = string.match(entry, '[^|]*$')
  end
  return files
end

-- The key that keeps two jobs from saving the same prefix at once.
function snapshots.save_lock(store, snapshot)
  return K.snapshot_lock .. store .. ':' .. snapshot.identity .. snapshots.last_digest(snapshot)
end

-- List a file for a worker to erase from the time `due` on.
function snapshots.trash(store, file, due) redis.call('ZADD', K.snapshot_trash .. store, due, file) end

function snapshots.mark_used(store, file, age_ms)
  redis.call('ZADD', K.snapshots_used .. store, clock.now - (age_ms or 0), file)
end

-- Write the record and count its bytes. It cannot be found until it is published.
function snapshots.add(store, snapshot)
  redis.call('HSET', K.snapshots .. store, snapshot.file, cjson.encode(snapshot))
  redis.call('HINCRBY', K.snapshot_sizes .. store, 'bytes', string.format('%d', snapshot.bytes))
end

function snapshots.publish(store, snapshot, age_ms)
  redis.call('ZREM', K.snapshot_trash .. store, snapshot.file)
  snapshots.mark_used(store, snapshot.file, age_ms)
  for _, digest in ipairs(snapshot.digests) do
    redis.call('ZADD', K.snapshot_index .. store, 0, index_entry(snapshot, digest))
  end
end

function snapshots.drop(store, snapshot)
  redis.call('HDEL', K.snapshots .. store, snapshot.file)
  redis.call('HINCRBY', K.snapshot_sizes .. store, 'bytes', string.format('%d', 0 - snapshot.bytes))
  local was_committed = redis.call('ZREM', K.snapshots_used .. store, snapshot.file) == 1
  if was_committed then
    for _, digest in ipairs(snapshot.digests) do
      redis.call('ZREM', K.snapshot_index .. store, index_entry(snapshot, digest))
    end
    snapshots.trash(store, snapshot.file, clock.now)
    table.insert(snapshots.dropped, snapshot.file)
  else
    -- A reserved file is in the trash already, due when its save times out.
    redis.call('DEL', snapshots.save_lock(store, snapshot))
  end
end

-- Drop the least recently used snapshots until the store is within the limits. Returns whether it now is.
-- With an `age_ms` above 0, only those that have not been used for so long may go.
function snapshots.evict(store, max_files, max_bytes, age_ms)
  local latest = (age_ms or 0) > 0 and clock.now - age_ms or '+inf'
  while redis.call('HLEN', K.snapshots .. store) > max_files
    or (tonumber(redis.call('HGET', K.snapshot_sizes .. store, 'bytes')) or 0) > max_bytes do
    local oldest = redis.call('ZRANGEBYSCORE', K.snapshots_used .. store, '-inf', latest, 'LIMIT', 0, 1)[1]
    if not oldest then return false end
    snapshots.drop(store, (snapshots.load(store, oldest)))
  end
  return true
end

-- Every store, as a list of {id, folder}.
function snapshots.stores()
  local fields, stores = redis.call('HGETALL', K.snapshot_folders), {}
  for i = 1, #fields, 2 do stores[#stores + 1] = { id = fields[i], folder = fields[i + 1] } end
  return stores
end

-- The key of a tombstone, which holds the time of an erasure. `kind` is 'document', with a document cache's
-- id as `owner`; or it is 'prompts' or 'documents', with an account, or '' for all accounts.
function snapshots.tombstone(kind, owner) return K.snapshot_lock .. 'erased:' .. kind .. ':' .. owner end

-- Whether a job may save this snapshot: its slot holds only what it put there, and no erasure since the job
-- began covers the snapshot. Erased text must not come back through a job that was already under way.
function snapshots.may_save(snapshot, job_id, fencing_token)
  local job = slot_cache.undisturbed_job(job_id, fencing_token)
  if not job then return false end
  local has_document = snapshot.document ~= ''
  if has_document and redis.call('EXISTS', snapshots.tombstone('document', snapshot.document)) == 1 then
    return false
  end
  local kind = has_document and 'documents' or 'prompts'
  local erasures = redis.call('MGET', snapshots.tombstone(kind, ''), snapshots.tombstone(kind, snapshot.account))
  for _, erased_at in ipairs(erasures) do
    if erased_at and tonumber(erased_at) >= job.created then return false end
  end
  return true
end

return snapshots
