#!lua flags=allow-oom
-- Pass on the new events of all of a worker's streams.
-- ARGV: for each job, its id, its holder and its events.
-- Result: the holders that should stop, because nobody waits or the lease was lost.
--include mail
local stop = {}
for i = 1, #ARGV, 3 do
  local id, holder, events = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local row = call('HMGET', K.job .. id, 'holder', 'cancelled', 'shared', 'sent')
  if row[1] ~= holder or row[2] then
    stop[#stop + 1] = holder
  else
    if row[3] == '1' then call('RPUSH', K.log .. id, events) end
    local waiters, sent = call('HGETALL', K.waiters .. id), false
    for j = 1, #waiters, 2 do
      if streams(waiters[j + 1]) then
        tell(waiters[j], waiters[j + 1], 'e', events)
        sent = true
      end
    end
    if sent and not row[4] then call('HSET', K.job .. id, 'sent', 1) end
  end
end
post()
return stop
