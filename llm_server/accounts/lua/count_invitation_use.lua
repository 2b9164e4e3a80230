#!lua
-- Takes one of an invitation's uses or gives it back, so that people who join at once cannot pass its limit.
-- Arguments: id, change (1 or -1).
-- Result: counted, which is false if the invitation is used up or has been revoked.
local script = require('store.script')
local args = script.args()

local stored = redis.call('HGET', K.invitations, args.id)
local used = tonumber(redis.call('HGET', K.invitation_uses, args.id) or 0) + args.change
if not stored or used > cjson.decode(stored).uses then return script.result({ counted = false }) end
redis.call('HSET', K.invitation_uses, args.id, used)
return script.result({ counted = true })
