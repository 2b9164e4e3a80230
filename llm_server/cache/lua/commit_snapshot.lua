#!lua flags=allow-oom
-- Make a reserved snapshot findable, now that its whole file is on disk.
-- Arguments: store, snapshot, job_id, fencing_token, max_files, max_bytes, age_ms (that it starts with).
-- Result: files to remove, with the snapshot's own if it cannot be kept.
local clock = require('store.clock')
local script = require('store.script')
local snapshots = require('cache.snapshots')
local args = script.args()
local store, snapshot = args.store, args.snapshot

local reserved = snapshots.load(store, snapshot.file)
if reserved and reserved.nonce ~= snapshot.nonce then return script.result({}) end -- the name has been reused
if reserved then snapshots.drop(store, reserved) end
redis.call('HSET', K.snapshot_sizes .. store, 'token', snapshot.bytes / snapshot.tokens)
if not reserved or snapshot.bytes > args.max_bytes
  or not snapshots.may_save(snapshot, args.job_id, args.fencing_token) then
  snapshots.trash(store, snapshot.file, clock.now)
  return script.result({ files = { snapshot.file } })
end
snapshots.add(store, snapshot)
local fits = snapshots.evict(store, args.max_files, args.max_bytes, args.age_ms)
snapshots.publish(store, snapshot, args.age_ms)
if snapshot.unproven and not fits then snapshots.drop(store, snapshot) end -- it was larger than expected
return script.result({ files = snapshots.dropped })
