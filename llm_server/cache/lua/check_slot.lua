#!lua flags=allow-oom
-- Whether a job's slot holds what the job put there.
-- Arguments: job_id, fencing_token, and the store, file and nonce of the snapshot that it restored, if any.
-- Result: intact, which is false if an embedding may have used the slot, or the file's name has been reused.
local script = require('store.script')
local slot_cache = require('scheduler.slot_cache')
local snapshots = require('cache.snapshots')
local args = script.args()

if args.file then
  local snapshot = snapshots.load(args.store, args.file)
  if not snapshot or snapshot.nonce ~= args.nonce then return script.result({ intact = false }) end
end
return script.result({ intact = slot_cache.undisturbed_job(args.job_id, args.fencing_token) and true or false })
