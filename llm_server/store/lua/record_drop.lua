#!lua flags=allow-oom
-- Drop records.
-- ARGV: 'ids' and the ids;
--       or 'oldest', the kind, the account, the id to spare, and the count and bytes to come down to.
-- Result: {1 if there is more to do, erased ids}
--include record
local MOST = 200 -- in one call, so that other clients of Redis get their turn
if ARGV[1] == 'ids' then
  for i = 2, #ARGV do drop(ARGV[i]) end
  return { 0, erased }
end

local kind, account, spared = KINDS[ARGV[2]], ARGV[3], ARGV[4]
local index, skipped = kind.index .. account, 0
for _ = 1, MOST do
  if call('ZCARD', index) <= tonumber(ARGV[5]) and total(kind, account, 'bytes') <= tonumber(ARGV[6]) then
    return { 0, erased }
  end
  local id
  repeat
    id = call('ZRANGE', index, skipped, skipped)[1]
    if not id then return { 0, erased } end
    local stays = id == spared or call('ZSCORE', kind.active, id)
    if stays then skipped = skipped + 1 end
  until not stays
  drop(id)
  call('ZREM', index, id)
end
return { 1, erased }
