#!lua flags=allow-oom
-- Add an action to the log, which is bounded in length and age.
-- ARGV: an Action (audit.py); its time in milliseconds; the most actions; the milliseconds they are kept.
-- Result: none.
redis.call('ZADD', K.audit, ARGV[2], ARGV[1])
redis.call('ZREMRANGEBYRANK', K.audit, 0, -ARGV[3] - 1)
redis.call('ZREMRANGEBYSCORE', K.audit, '-inf', ARGV[2] - ARGV[4])
redis.call('PEXPIRE', K.audit, ARGV[4])
