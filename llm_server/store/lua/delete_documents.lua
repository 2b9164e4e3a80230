#!lua flags=allow-oom
-- Delete a document cache's record.
-- ARGV: the account; the name.
-- Result: its id, or nil if there is none.
--include base
local account, name = ARGV[1], ARGV[2]
local list = K.document_caches .. account
local summary = call('HGET', list, name)
if not summary then return nil end
summary = cjson.decode(summary)
call('DEL', K.document_cache .. account .. ' ' .. name)
call('HDEL', list, name)
call('HINCRBY', K.document_totals, account, string.format('%d', 0 - summary.bytes))
if call('EXISTS', list) == 0 then call('HDEL', K.document_totals, account) end
return summary.id
