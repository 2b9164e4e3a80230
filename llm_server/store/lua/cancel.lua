#!lua flags=allow-oom
-- End requests on the operator's word.
-- ARGV: a Failure; whose requests: an account and one key's id, each '' for any; the jobs to look in.
-- Result: how many requests were ended.
--include ending
local failure, account, key, ended = cjson.decode(ARGV[1]), ARGV[2], ARGV[3], 0
for n = 4, #ARGV do
  local job, waiters = load_job(ARGV[n]), call('HGETALL', K.waiters .. ARGV[n])
  for i = 1, #waiters, 2 do
    local who = details(waiters[i + 1])
    if (account == '' or who.account == account) and (key == '' or who.key == key) then
      leave(job, waiters[i], failure)
      ended = ended + 1
    end
  end
end
dispatch_all()
post()
return ended
