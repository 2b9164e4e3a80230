#!lua
-- Store a document cache, or only check that it could be stored.
-- Arguments: account, summary (a Blob of its Summary), max_caches, max_bytes, and the whole DocumentCache as
--   record (a Blob) or staged (its key). With neither, nothing is written.
-- Result: problem (see _Saved in documents.py), if any; with the amount that is over a quota.
local script = require('store.script')
local staging = require('store.staging')
local args = script.args()
local account, summary_json = args.account, script.blob(args.summary)
local summary, summaries = cjson.decode(summary_json), K.document_caches .. account

local function refuse(problem, amount) return script.result({ problem = problem, amount = amount }) end

if redis.call('EXISTS', K.account .. account) == 0 then return refuse('account_deleted') end
local old = redis.call('HGET', summaries, summary.name)
old = old and cjson.decode(old)
local is_new = summary.previous == ''
if is_new and old then return refuse('exists') end
if not is_new and not (old and old.revision == summary.previous) then return refuse('changed') end
local count = redis.call('HLEN', summaries)
if is_new and count >= args.max_caches then return refuse('too_many_caches', count) end
local bytes = (tonumber(redis.call('HGET', K.document_totals, account)) or 0) + summary.bytes - (old and old.bytes or 0)
if bytes > args.max_bytes then return refuse('too_many_bytes', bytes) end

if args.record or args.staged then
  local key = K.document_cache .. account .. ' ' .. summary.name
  if args.staged then staging.commit(args.staged, key) else redis.call('SET', key, script.blob(args.record)) end
  redis.call('HSET', summaries, summary.name, summary_json)
  redis.call('HSET', K.document_totals, account, string.format('%d', bytes))
end
return script.result({})
