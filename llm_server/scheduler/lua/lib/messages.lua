-- Messages to web processes. Only this module writes them, and only scheduler/messages.py reads them.
-- Each process gets one PUBLISH from a script. Each line of it is "request,request,... KIND JSON", with no space
-- after the one letter of the kind. A bundle names its requests in its JSON, so its line begins instead with the
-- positions of those entries that are void, because their jobs have lost their leases.
local clock = require('store.clock')
local call = redis.call
local messages = {}
local pending = {} -- web process -> its messages in order, each with the requests that get it

function messages.send(web, request, kind, json)
  local for_web = pending[web] or {}
  local last = for_web[#for_web]
  if last and last.json == json and last.kind == kind then
    last[#last + 1] = request
  else
    pending[web], for_web[#for_web + 1] = for_web, { request, kind = kind, json = json }
  end
end

-- `bundle` is no longer than MOST_MESSAGE_BYTES.
function messages.send_bundle(web, bundle, void)
  local for_web = pending[web] or {}
  void.kind, void.json = CONST.BUNDLE, bundle
  pending[web], for_web[#for_web + 1] = for_web, void
end

-- A script that may have sent anything calls this last.
function messages.flush()
  for web, for_web in pairs(pending) do
    local lines = {}
    for i, requests in ipairs(for_web) do
      local json = requests.json
      local kind, body = requests.kind, json
      if #json > CONST.MOST_MESSAGE_BYTES then
        kind, body = CONST.STORED, requests[1] .. ':' .. clock.microseconds .. ':' .. i
        call('SET', K.large_message .. body, requests.kind .. json, 'PX', 60000)
      end
      lines[i] = table.concat(requests, ',') .. ' ' .. kind .. body
    end
    call('PUBLISH', K.inbox .. web, table.concat(lines, '\n'))
  end
end

return messages
