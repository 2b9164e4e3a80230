#!lua flags=allow-oom
-- Changes a key's expiry or name in one step, so that a key revoked meanwhile does not come back.
-- Arguments: id; expires and name, each left out to keep it.
-- Result: key (a Blob of its KeyRecord), or nothing if there is none of that id.
local script = require('store.script')

local args = script.args()
local digest = redis.call('HGET', K.key_ids, args.id)
local stored = digest and redis.call('GET', K.key .. digest)
if not stored then return script.result({}) end
local key = cjson.decode(stored)
key.expires, key.name = args.expires or key.expires, args.name or key.name
stored = cjson.encode(key)
redis.call('SET', K.key .. digest, stored)
return script.result({ key = script.attach(stored) })
