#!lua
-- Make room for a snapshot and name its file. It replaces the older snapshots of its conversation or documents.
-- Arguments: store, folder, snapshot (with no file, if the store reuses a fixed set of names), file_prefix (of
--   those names), job_id, fencing_token, max_files, max_bytes, age_ms (that it starts with), save_timeout_ms.
-- Result: file, unless the snapshot is not to be saved; dropped (files to remove).
local clock = require('store.clock')
local script = require('store.script')
local snapshots = require('cache.snapshots')
local args = script.args()
local store, snapshot = args.store, args.snapshot
local trash = K.snapshot_trash .. store

local function result(file) return script.result({ file = file, dropped = snapshots.dropped }) end

-- The snapshots that the new one extends, or nil if an equal one is already saved.
local function superseded_snapshots()
  local superseded = {}
  for _, digest in ipairs(snapshot.digests) do
    for _, file in ipairs(snapshots.files_holding(store, snapshot.identity, digest, -1)) do
      local other = snapshots.load(store, file)
      local same_kind = other.exact == snapshot.exact and other.document == snapshot.document
      if same_kind and snapshots.last_digest(other) == digest then
        if digest == snapshots.last_digest(snapshot) then return nil end
        superseded[#superseded + 1] = other
      end
    end
  end
  return superseded
end

local function has_record(file) return redis.call('HEXISTS', K.snapshots .. store, file) == 1 end

-- One of the fixed names. Files in the trash come first, newest first, since saving over one also erases it.
local function free_name()
  local pattern = '^' .. string.gsub(args.file_prefix, '%-', '%%-') .. '(%d+)%.'
  for _, file in ipairs(redis.call('ZREVRANGEBYSCORE', trash, clock.now, 0)) do
    local number = tonumber(string.match(file, pattern))
    if number and number < args.max_files and not has_record(file) then return file end
  end
  for number = 0, args.max_files - 1 do
    local file = args.file_prefix .. number .. '.state'
    if not has_record(file) and not redis.call('ZSCORE', trash, file) then return file end
  end
  return nil
end

local bytes_per_token = tonumber(redis.call('HGET', K.snapshot_sizes .. store, 'token')) or 0
snapshot.bytes = math.ceil(snapshot.tokens * bytes_per_token)
if snapshot.bytes > args.max_bytes then return result(nil) end
if not snapshots.may_save(snapshot, args.job_id, args.fencing_token) then return result(nil) end
if redis.call('EXISTS', snapshots.save_lock(store, snapshot)) == 1 then return result(nil) end

local superseded = superseded_snapshots()
if not superseded then return result(nil) end
for _, other in ipairs(superseded) do snapshots.drop(store, other) end
if not snapshots.evict(store, args.max_files - 1, args.max_bytes - snapshot.bytes, args.age_ms) then
  return result(nil)
end

if snapshot.file == '' then snapshot.file = free_name() end
if not snapshot.file then return result(nil) end
snapshots.add(store, snapshot)
snapshots.trash(store, snapshot.file, clock.now + args.save_timeout_ms) -- in case it is never committed
redis.call('SET', snapshots.save_lock(store, snapshot), 1, 'PX', args.save_timeout_ms)
redis.call('HSET', K.snapshot_folders, store, args.folder)
return result(snapshot.file)
