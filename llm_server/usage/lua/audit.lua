#!lua flags=allow-oom
-- Add an action to the audit log, which is bounded in length and age.
-- Arguments: action (a Blob of an Action's JSON), at_ms, max_actions, ttl_ms.
local script = require('store.script')
local args = script.args()

redis.call('ZADD', K.audit, args.at_ms, script.blob(args.action))
redis.call('ZREMRANGEBYRANK', K.audit, 0, -args.max_actions - 1)
redis.call('ZREMRANGEBYSCORE', K.audit, '-inf', args.at_ms - args.ttl_ms)
redis.call('PEXPIRE', K.audit, args.ttl_ms)
