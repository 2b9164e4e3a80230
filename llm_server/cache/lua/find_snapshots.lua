#!lua
-- Look up the snapshot for each prefix of a prompt, and remember that the prefixes have been seen.
-- Arguments: store, identity (the engine's), backend, job_id, fencing_token, digests (longest prefix first),
--   ttl_ms (for how long a prefix is remembered), unproven_key.
-- Result: slot_disturbed; or else now, timings (name -> Blob), unproven_saves, and matches: for each digest,
--   whether it was seen before and the smallest snapshot that holds it, if any (a Blob).
local clock = require('store.clock')
local script = require('store.script')
local slot_cache = require('scheduler.slot_cache')
local snapshots = require('cache.snapshots')
local args = script.args()
local MAX_SEEN_PREFIXES = 50000

if not slot_cache.undisturbed_job(args.job_id, args.fencing_token) then
  return script.result({ slot_disturbed = true })
end

local fields, timings = redis.call('HGETALL', K.snapshot_timings .. args.backend .. args.identity), {}
for i = 1, #fields, 2 do timings[fields[i]] = script.attach(fields[i + 1]) end

local seen_prefixes, matches, found_longer = K.seen_prefixes .. args.identity, {}, false
for i, digest in ipairs(args.digests) do
  matches[i] = { seen = redis.call('ZADD', seen_prefixes, clock.now, digest) == 0 }
  local file = snapshots.files_holding(args.store, args.identity, digest, 1)[1]
  if file then
    local snapshot, json = snapshots.load(args.store, file)
    matches[i].snapshot = script.attach(json)
    -- The longest match counts as used. So does a shared prefix, to outlast the conversations that begin with it.
    if snapshot and (snapshot.exact or not found_longer) then snapshots.mark_used(args.store, file) end
    found_longer = true
  end
end
redis.call('ZREMRANGEBYRANK', seen_prefixes, 0, -MAX_SEEN_PREFIXES - 1)
redis.call('ZREMRANGEBYSCORE', seen_prefixes, 0, clock.now - args.ttl_ms)
redis.call('PEXPIRE', seen_prefixes, args.ttl_ms)
local unproven_saves = tonumber(redis.call('GET', args.unproven_key))
return script.result({ now = clock.now, timings = timings, unproven_saves = unproven_saves, matches = matches })
