#!lua flags=allow-oom
-- Drop an account's oldest finished records until it is within a quota.
-- Arguments: kind, account, spared (an id that must stay), max_count, max_bytes.
-- Result: erased, and more if the caller should run this again.
local records = require('records.records')
local script = require('store.script')
local args = script.args()
local kind = records.kinds[args.kind]
local index = kind.index .. args.account

local function within_quota()
  return redis.call('ZCARD', index) <= args.max_count and records.total(kind, args.account, 'bytes') <= args.max_bytes
end

local skipped = 0
local function oldest_droppable()
  while true do
    local id = redis.call('ZRANGE', index, skipped, skipped)[1]
    if not id or not (id == args.spared or redis.call('ZSCORE', kind.active, id)) then return id end
    skipped = skipped + 1
  end
end

for _ = 1, records.MAX_PER_CALL do
  local id = not within_quota() and oldest_droppable()
  if not id then return script.result({ erased = records.erased }) end
  records.drop(id)
  redis.call('ZREM', index, id) -- in case the index names a record that no longer exists
end
return script.result({ erased = records.erased, more = true })
