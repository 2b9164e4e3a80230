#!lua flags=no-writes
-- The state of the queue and of each model.
-- ARGV: for each model, its name, its pool and its backends with commas between.
-- Result: {jobs waiting, jobs running, workers alive, the model of the newest running job,
--          then for each model {slots up, slots busy, context, a newcomer's wait}}
--include outlook
local newest = call('ZRANGE', K.leases, -1, -1)[1]
local result = {
  call('ZCARD', K.waiting), call('ZCARD', K.leases), call('ZCOUNT', K.workers, now, '+inf'),
  newest and load_job(newest).model or '',
}
for i = 1, #ARGV, 3 do
  local slots, busy, context = 0, 0, nil
  for id in string.gmatch(ARGV[i + 2], '%w+') do
    local row = call('HMGET', K.backend .. id, 'up_until', 'drained', 'info')
    local info = row[3] and cjson.decode(row[3])
    if info then context = math.min(context or info.context, info.context) end
    if info and tonumber(row[1]) > now and not row[2] then slots = slots + info.slots end
    busy = busy + call('HLEN', K.busy .. id)
  end
  result[#result + 1] = { slots, busy, context or 0, outlook(ARGV[i], ARGV[i + 1]) }
end
return result
