#!lua flags=allow-oom
-- Drop the expired snapshots of every store, including those of engines that are no longer in the settings.
-- Arguments: ttl_ms.
-- Result: files to remove, each as {folder, file}.
local clock = require('store.clock')
local script = require('store.script')
local snapshots = require('cache.snapshots')
local cutoff = clock.now - script.args().ttl_ms

local files = {}
for _, store in ipairs(snapshots.stores()) do
  for _, file in ipairs(redis.call('ZRANGEBYSCORE', K.snapshots_used .. store.id, 0, cutoff)) do
    snapshots.drop(store.id, (snapshots.load(store.id, file)))
    files[#files + 1] = { folder = store.folder, file = file }
  end
end
return script.result({ files = files })
