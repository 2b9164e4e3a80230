-- The script's side of store/staging.py.
local staging = {}

-- Makes the staged value that of `key`. It fails if the value has expired, so call it before any other write.
function staging.commit(staged, key)
  redis.call('RENAME', staged, key)
  redis.call('PERSIST', key)
end

return staging
