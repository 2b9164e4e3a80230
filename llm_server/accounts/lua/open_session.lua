#!lua flags=allow-oom
-- Start a session, and take back any attempt that was counted for it. An operator can sign in to a full Redis.
-- Arguments: holder (the id of a key or an identity), token_digest, ttl_ms, max_sessions (of one holder);
--            address_digest, if an attempt was counted.
local clock = require('store.clock')
local script = require('store.script')
local args = script.args()
local sessions = K.session .. args.holder

if args.address_digest then
  local attempts = K.sign_ins .. args.address_digest
  if redis.call('DECR', attempts) <= 0 then redis.call('DEL', attempts) end
end
redis.call('ZADD', sessions, clock.now + args.ttl_ms, args.token_digest)
redis.call('ZREMRANGEBYRANK', sessions, 0, -args.max_sessions - 1)
redis.call('PEXPIRE', sessions, args.ttl_ms)
