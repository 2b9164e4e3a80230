-- The event log of a long reply: its events in order, as a list of pieces that are each a JSON array.
-- A whole reply is its log and then its last events. Most replies are shorter than a piece, and have no log.
-- No script reads a log or copies it. It is named after its job, and lasts while anything holds it:
-- that job, an entry of the response cache, or a request that is reading it.
local call = redis.call
local event_log = {}

function event_log.hold(name) call('INCR', K.event_log_holds .. name) end

function event_log.release(name)
  if call('DECR', K.event_log_holds .. name) <= 0 then
    call('UNLINK', K.event_log .. name, K.event_log_holds .. name)
  end
end

-- The request holds the log until it leaves, or its web process dies.
function event_log.add_reader(name, web, request)
  if call('HSET', K.log_readers .. web, request, name) == 1 then event_log.hold(name) end
end

function event_log.remove_reader(web, request)
  local name = call('HGET', K.log_readers .. web, request)
  if not name then return end
  call('HDEL', K.log_readers .. web, request)
  event_log.release(name)
end

-- Removes up to `most` of a web process's readers.
function event_log.remove_readers(web, most)
  for _, request in ipairs(call('HRANDFIELD', K.log_readers .. web, most)) do event_log.remove_reader(web, request) end
end

return event_log
