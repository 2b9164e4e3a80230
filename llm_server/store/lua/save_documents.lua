#!lua
-- Put a document cache in place, or only say whether it could be.
-- ARGV: the account; the name; its Summary; the whole DocumentCache, or '' only to look; the revision that
--       it replaces, or '' if it is new; max_document_caches; max_document_bytes.
-- Result: {''} if all is well, else {'exists' | 'changed' | 'account' | 'caches' | 'bytes', the figure}
--include base
local account, name, summary, replaces = ARGV[1], ARGV[2], cjson.decode(ARGV[3]), ARGV[5]
local list = K.document_caches .. account
if call('EXISTS', K.account .. account) == 0 then return { 'account', 0 } end
local old = call('HGET', list, name)
old = old and cjson.decode(old)
if old and replaces == '' then return { 'exists', 0 } end
if replaces ~= '' and not (old and old.revision == replaces) then return { 'changed', 0 } end
if not old and call('HLEN', list) >= tonumber(ARGV[6]) then return { 'caches', call('HLEN', list) } end
local bytes = (tonumber(call('HGET', K.document_totals, account)) or 0) + summary.bytes - (old and old.bytes or 0)
if bytes > tonumber(ARGV[7]) then return { 'bytes', bytes } end
if ARGV[4] ~= '' then
  call('SET', K.document_cache .. account .. ' ' .. name, ARGV[4])
  call('HSET', list, name, ARGV[3])
  call('HSET', K.document_totals, account, string.format('%d', bytes))
end
return { '', 0 }
