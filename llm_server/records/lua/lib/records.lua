-- What accounts store: responses, files and batches. The start of an id names its kind.
--
-- A record is a hash of version, account, size, the fields of its kind, and these where they apply:
--   listed    set while its owner can see it
--   parent    the id of a record that it depends on
--   holds     how many records depend on it
--   driver    the token of its lease, while it is active (still being worked on)
--   reserved  its size when it became active
--   cancel    when its owner cancelled it, in Unix time
local clock = require('store.clock')

local records = {
  kinds = {
    resp = { record = K.response, index = K.responses, totals = K.response_sizes, expiry = K.responses_expiry,
      active = K.responses_active, events = K.response_events },
    file = { record = K.file, index = K.files, totals = K.file_sizes, expiry = K.files_expiry },
    -- A batch's results so far count against its account's quota for files.
    batch = { record = K.batch, index = K.batches, totals = K.file_sizes, expiry = K.batches_expiry,
      active = K.batches_active },
  },
  MAX_PER_CALL = 200, -- records that one script goes through, so that it does not block Redis for long
}
records.erased = {} -- the ids that this script has erased, so that Python can remove their files

function records.kind(id) return records.kinds[string.match(id, '^%a+')] end

function records.key(id) return records.kind(id).record .. id end

-- One of an account's totals: 'bytes', 'active' or 'reserved'.
function records.total(kind, account, name)
  return tonumber(redis.call('HGET', kind.totals .. account, name)) or 0
end

function records.add_to_total(kind, account, name, amount)
  if amount ~= 0 and redis.call('HINCRBY', kind.totals .. account, name, amount) == 0 then
    redis.call('HDEL', kind.totals .. account, name)
  end
end

function records.resize(id, size)
  local account, old_size = unpack(redis.call('HMGET', records.key(id), 'account', 'size'))
  redis.call('HSET', records.key(id), 'size', size)
  records.add_to_total(records.kind(id), account, 'bytes', size - (tonumber(old_size) or 0))
end

function records.grant_lease(id, token)
  redis.call('HSET', records.key(id), 'driver', token)
  redis.call('ZADD', records.kind(id).active, clock.now + CONST.LEASE_MS, id)
end

function records.lease_is_held(lease) return redis.call('HGET', records.key(lease.id), 'driver') == lease.token end

function records.set_expiry(id, seconds)
  redis.call('ZADD', records.kind(id).expiry, clock.now + math.ceil(seconds * 1000), id)
end

-- End the record's lease, and give back the quota that it reserved.
function records.deactivate(id)
  local kind, key = records.kind(id), records.key(id)
  local account, reserved = unpack(redis.call('HMGET', key, 'account', 'reserved'))
  if not reserved then return end
  records.add_to_total(kind, account, 'active', -1)
  records.add_to_total(kind, account, 'reserved', -tonumber(reserved))
  redis.call('HDEL', key, 'driver', 'reserved', 'request')
  redis.call('ZREM', kind.active, id)
end

-- End the record's dependence on its parent. Returns the parent's id if that can now be erased.
function records.release_parent(id)
  local parent = redis.call('HGET', records.key(id), 'parent')
  redis.call('HDEL', records.key(id), 'parent')
  if not parent or redis.call('EXISTS', records.key(parent)) == 0 then return nil end
  local unneeded = redis.call('HINCRBY', records.key(parent), 'holds', -1) == 0
  return unneeded and redis.call('HEXISTS', records.key(parent), 'listed') == 0 and parent
end

-- Delete the record, if `id` is one, and each ancestor that was kept only for it.
function records.erase(id)
  while id do
    local parent, events = records.release_parent(id), records.kind(id).events
    records.resize(id, 0)
    redis.call('UNLINK', records.key(id))
    if events then redis.call('UNLINK', events .. id) end
    table.insert(records.erased, id)
    id = parent
  end
end

-- Hide the record from its owner. It is erased now, or else with the last record that depends on it.
function records.drop(id)
  local kind, key = records.kind(id), records.key(id)
  local account, dependents = unpack(redis.call('HMGET', key, 'account', 'holds'))
  redis.call('ZREM', kind.expiry, id)
  if not account then return end
  records.deactivate(id)
  redis.call('ZREM', kind.index .. account, id)
  redis.call('HDEL', key, 'listed')
  if (tonumber(dependents) or 0) == 0 then records.erase(id) end
end

return records
