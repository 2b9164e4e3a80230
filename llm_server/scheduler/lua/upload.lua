#!lua
-- Adds a piece to the payload of a job that is not yet admitted. See lib/payloads.lua.
-- Arguments: job, piece (a blob).
-- Result: lost, if the upload has been cleared away.
local script = require('store.script')

local args = script.args()
if redis.call('EXISTS', K.upload .. args.job) == 0 then return script.result({ lost = true }) end
redis.call('RPUSH', K.payload .. args.job, script.blob(args.piece))
return script.result({})
