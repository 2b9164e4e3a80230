#!lua flags=allow-oom
-- A worker says that it is alive, and renews the leases of its jobs.
-- ARGV: the worker; its WorkerRecord, or '' if it is leaving; for each job, its id and its holder.
-- Result: the holders that should stop, because nobody waits or the lease was lost.
--include base
if ARGV[2] == '' then
  call('ZREM', K.workers, ARGV[1])
else
  call('ZADD', K.workers, now + LEASE, ARGV[1])
  call('SET', K.worker .. ARGV[1], ARGV[2], 'PX', LEASE)
end
local stop = {}
for i = 3, #ARGV, 2 do
  local row = call('HMGET', K.job .. ARGV[i], 'holder', 'cancelled')
  if row[1] == ARGV[i + 1] then call('ZADD', K.leases, now + LEASE, ARGV[i]) end
  if row[1] ~= ARGV[i + 1] or row[2] then stop[#stop + 1] = ARGV[i + 1] end
end
return stop
