#!lua flags=allow-oom
-- Drop the snapshots of one document cache, of one account, or of everybody.
-- Arguments: document (a document cache's id, or '' for any), account (or '' for any),
--   prompts (whether to drop saved prompts), documents (whether to drop the snapshots of document caches).
-- Result: files to remove, each as {folder, file}.
local clock = require('store.clock')
local script = require('store.script')
local snapshots = require('cache.snapshots')
local args = script.args()
local TOMBSTONE_MS = 86400000 -- longer than any job

local function leave_tombstone(kind, owner)
  redis.call('SET', snapshots.tombstone(kind, owner), clock.now, 'PX', TOMBSTONE_MS)
end

local function matches(snapshot)
  return ((snapshot.document == '' and args.prompts) or (snapshot.document ~= '' and args.documents))
    and (args.account == '' or snapshot.account == args.account)
    and (args.document == '' or snapshot.document == args.document)
end

if args.document ~= '' then
  leave_tombstone('document', args.document)
else
  if args.prompts then leave_tombstone('prompts', args.account) end
  if args.documents then leave_tombstone('documents', args.account) end
end

local files = {}
for _, store in ipairs(snapshots.stores()) do
  for _, json in ipairs(redis.call('HVALS', K.snapshots .. store.id)) do
    local snapshot = cjson.decode(json)
    if matches(snapshot) then
      snapshots.drop(store.id, snapshot)
      files[#files + 1] = { folder = store.folder, file = snapshot.file }
    end
  end
end
return script.result({ files = files })
