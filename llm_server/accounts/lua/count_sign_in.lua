#!lua flags=allow-oom
-- Count an attempt to sign in. It runs before the key is checked, so concurrent attempts cannot pass the limit.
-- Arguments: address_digest, max_attempts, window_ms.
-- Result: retry_after_ms, which is 0 if the attempt may go ahead.
local script = require('store.script')
local args = script.args()
local key = K.sign_ins .. args.address_digest

if tonumber(redis.call('GET', key) or 0) >= args.max_attempts then
  return script.result({ retry_after_ms = math.max(1, redis.call('PTTL', key)) })
end
if redis.call('INCR', key) == 1 then redis.call('PEXPIRE', key, args.window_ms) end
return script.result({ retry_after_ms = 0 })
