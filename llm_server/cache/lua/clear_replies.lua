#!lua flags=allow-oom
-- Deletes one page of the response cache.
-- Arguments: cursor (ZSCAN's); account, to delete only its entries.
-- Result: cursor (the next), deleted (how many entries).
local script = require('store.script')
local replies = require('cache.replies')

local args, deleted = script.args(), 0
local cursor, page = unpack(redis.call('ZSCAN', K.cache_used, args.cursor, 'COUNT', 500))
for i = 1, #page, 2 do
  if not args.account or redis.call('HGET', K.cached .. page[i], 'account') == args.account then
    replies.delete(page[i])
    deleted = deleted + 1
  end
end
return script.result({ cursor = cursor, deleted = deleted })
