#!lua flags=allow-oom
-- Evict snapshots past a store's limits, and list the files that are due to be erased.
-- Arguments: store, max_files, max_bytes, claim_ms (for how long the files are the caller's; 0 only lists them).
-- Result: files. While they are claimed they go to no other caller, and their names are not reused.
local clock = require('store.clock')
local script = require('store.script')
local snapshots = require('cache.snapshots')
local args = script.args()
local MAX_FILES_PER_CALL = 64

snapshots.evict(args.store, args.max_files, args.max_bytes)
local files = redis.call('ZRANGEBYSCORE', K.snapshot_trash .. args.store, 0, clock.now, 'LIMIT', 0, MAX_FILES_PER_CALL)
for _, file in ipairs(files) do
  local never_committed = snapshots.load(args.store, file)
  if never_committed then snapshots.drop(args.store, never_committed) end
  if args.claim_ms > 0 then snapshots.trash(args.store, file, clock.now + args.claim_ms) end
end
return script.result({ files = files })
