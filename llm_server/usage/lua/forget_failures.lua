#!lua flags=allow-oom
-- Delete records of failed requests.
-- Arguments: log, members (Blobs, as lib/recent.lua stores them).
local script = require('store.script')
local recent = require('usage.recent')

local args = script.args()
for _, member in ipairs(args.members) do recent.remove_failure(args.log, script.blob(member)) end
