#!lua flags=allow-oom
-- Requests whose clients have gone stop waiting.
-- ARGV: the web process; the requests.
-- Result: none.
--include ending
for i = 2, #ARGV do
  local id = call('HGET', K.web .. ARGV[1], ARGV[i])
  local job = id and load_job(id)
  if job then
    leave(job, ARGV[i], LEFT)
    if job.state == 'leased' then dispatch_after(job) end
  end
end
post()
