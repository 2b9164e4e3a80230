#!lua flags=allow-oom
-- Delete a document cache's record, and end its share. Its snapshots are erased separately.
-- Arguments: account, name.
-- Result: id, if the cache existed.
local script = require('store.script')
local shares = require('cache.shares')
local args = script.args()
local summaries = K.document_caches .. args.account

local json = redis.call('HGET', summaries, args.name)
if not json then return script.result({}) end
local summary = cjson.decode(json)
redis.call('DEL', K.document_cache .. args.account .. ' ' .. args.name)
redis.call('HDEL', summaries, args.name)
shares.remove(args.account, args.name)
redis.call('HINCRBY', K.document_totals, args.account, string.format('%d', 0 - summary.bytes))
if redis.call('EXISTS', summaries) == 0 then redis.call('HDEL', K.document_totals, args.account) end
return script.result({ id = summary.id })
