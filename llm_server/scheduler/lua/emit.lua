#!lua flags=allow-oom
-- Passes on the new events of all of a worker's streams, and adds a piece to each one's journal in the same step.
-- Every token comes this way, so arguments go by position, and are few: most of Lua's cost is in taking each one in.
-- ARGV: how many bundles there are, of the events of jobs that have a known address;
--       for each, its web process, the bundle, its number of jobs, and for each of those its journal's key and piece;
--       then for each other job, its id, its fencing token, its events and its journal's piece.
-- Result: {the fencing tokens of the jobs that should stop, because nobody waits or the lease was lost;
--          {fencing token, web process, request} for each job whose address is now known}
--
-- A job gets an address once it has sent something, if nobody can join it. Its events then need no look-up.
local messages = require('scheduler.messages')
local prefill = require('scheduler.prefill')
local waiters = require('scheduler.waiters')
local call = redis.call

local at, stop, addresses = 2, {}, {}
for _ = 1, tonumber(ARGV[1]) do
  local web, bundle, count, void = ARGV[at], ARGV[at + 1], tonumber(ARGV[at + 2]), {}
  at = at + 3
  for position = 0, count - 1 do
    if call('RPUSHX', ARGV[at], ARGV[at + 1]) == 0 then
      void[#void + 1], stop[#stop + 1] = position, string.sub(ARGV[at], #K.journal + 1)
    end
    at = at + 2
  end
  messages.send_bundle(web, bundle, void)
end
for i = at, #ARGV, 4 do
  local id, fencing_token, events, piece = unpack(ARGV, i, i + 3)
  local current_token, cancelled, shared, sent, root, prefill_on =
    unpack(call('HMGET', K.job .. id, 'holder', 'cancelled', 'shared', 'sent', 'root', 'prefill_on'))
  if current_token ~= fencing_token or cancelled then
    stop[#stop + 1] = fencing_token
  else
    call('RPUSH', K.journal .. fencing_token, piece)
    if prefill_on then prefill.remove(id, prefill_on) end
    if shared == '1' and not root then call('RPUSH', K.job_events .. id, events) end
    for _, waiter in ipairs(waiters.all(root or id)) do
      if waiter.streams then
        messages.send(waiter.web, waiter.request, CONST.EVENTS, events)
        sent = sent or call('HSET', K.job .. id, 'sent', 1)
        if shared ~= '1' then addresses[#addresses + 1] = { fencing_token, waiter.web, waiter.request } end
      end
    end
  end
end
messages.flush()
return { stop, addresses }
