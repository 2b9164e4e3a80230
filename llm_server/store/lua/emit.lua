#!lua flags=allow-oom
-- Pass on the new events of all of a worker's streams.
-- ARGV: how many messages are ready to publish; for each, its web process and its text, in _mail.lua's form;
--       for each other job, its id, its holder and its events.
-- Result: {the holders that should stop, because nobody waits or the lease was lost;
--          {holder, web process, request} for each job whose messages can from now on come ready}
-- That is a job that nobody can join. Having sent something it never starts again, and its request ends with it,
-- so nobody would read what a worker that has lost the lease goes on to send.
--include mail
local others, stop, addresses = 2 + 2 * ARGV[1], {}, {}
for i = 2, others - 1, 2 do call('PUBLISH', K.inbox .. ARGV[i], ARGV[i + 1]) end
for i = others, #ARGV, 3 do
  local id, holder, events = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local row = call('HMGET', K.job .. id, 'holder', 'cancelled', 'shared', 'sent')
  if row[1] ~= holder or row[2] then
    stop[#stop + 1] = holder
  else
    local shared, waiters, sent = row[3] == '1', call('HGETALL', K.waiters .. id), false
    if shared then call('RPUSH', K.log .. id, events) end
    for j = 1, #waiters, 2 do
      if streams(waiters[j + 1]) then
        tell(waiters[j], waiters[j + 1], 'e', events)
        sent = true
      end
    end
    if sent and not row[4] then call('HSET', K.job .. id, 'sent', 1) end
    if sent and not shared then addresses[#addresses + 1] = { holder, web_of(waiters[2]), waiters[1] } end
  end
end
post()
return { stop, addresses }
