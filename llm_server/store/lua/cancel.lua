#!lua flags=allow-oom
-- End requests on the operator's word: those of one job, or those of an account.
-- ARGV: a Failure; 'job' and its id, or 'account', its name and one key's id ('' for all).
-- Result: how many requests were ended.
--include ending
local failure, by_job, name, key = cjson.decode(ARGV[1]), ARGV[2] == 'job', ARGV[3], ARGV[4]
local ids = { name }
if not by_job then
  ids = call('ZRANGE', K.leases, 0, -1)
  for _, line in ipairs(lines_in(nil)) do
    for _, id in ipairs(call('ZRANGE', lane_of(line.name, name), 0, -1)) do ids[#ids + 1] = id end
  end
end

local ended = 0
for _, id in ipairs(ids) do
  local job, waiters = load_job(id), call('HGETALL', K.waiters .. id)
  for i = 1, #waiters, 2 do
    local who = details(waiters[i + 1])
    if by_job or (who.account == name and (key == '' or who.key == key)) then
      leave(job, waiters[i], failure)
      ended = ended + 1
    end
  end
end
dispatch_all()
post()
return ended
