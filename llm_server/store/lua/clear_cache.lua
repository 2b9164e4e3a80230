#!lua flags=allow-oom
-- Forget one page of the response cache.
-- ARGV: a ZSCAN cursor; an account, or '' for all.
-- Result: {the next cursor, how many entries were forgotten}
--include cache
local page, forgotten = call('ZSCAN', K.cache_used, ARGV[1], 'COUNT', 500), 0
for i = 1, #page[2], 2 do
  local entry = page[2][i]
  if ARGV[2] == '' or call('HGET', K.cached .. entry, 'account') == ARGV[2] then
    forget(entry)
    forgotten = forgotten + 1
  end
end
return { page[1], forgotten }
