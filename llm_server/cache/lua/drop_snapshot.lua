#!lua flags=allow-oom
-- Drop one snapshot: it is damaged or useless, or its save failed.
-- Arguments: store, file, nonce, busy_ms (for how long the engine may still be writing the file).
-- Result: files to remove.
local clock = require('store.clock')
local script = require('store.script')
local snapshots = require('cache.snapshots')
local args = script.args()

local snapshot = snapshots.load(args.store, args.file)
if snapshot and snapshot.nonce ~= args.nonce then return script.result({}) end -- the name has been reused
if snapshot then snapshots.drop(args.store, snapshot) end
snapshots.trash(args.store, args.file, clock.now + args.busy_ms)
return script.result({ files = { args.file } })
