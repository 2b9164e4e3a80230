-- Messages to web processes, one PUBLISH for each. A line is "request,request,... " then a kind and JSON.
--include base
local PARCEL = 262144 -- Redis drops a subscriber that is sent too much at once, so more than this is fetched
local mail = {}

-- A waiter is 's' (it streams) or 'p', then its web process in 16 characters, then JSON.
local function streams(waiter) return string.byte(waiter) == 115 end
local function web_of(waiter) return string.sub(waiter, 2, 17) end

-- kind: 'e' for events, 'z' for the last events, 'x' for a failure. A script tells a request one thing at most.
local function tell(request, waiter, kind, json)
  local web = web_of(waiter)
  mail[web] = mail[web] or {}
  mail[web][json] = mail[web][json] or { kind = kind }
  table.insert(mail[web][json], request)
end

local function post()
  for web, messages in pairs(mail) do
    local lines = {}
    for json, requests in pairs(messages) do
      local message = requests.kind .. json
      if #message > PARCEL then
        local name = requests[1] .. ':' .. clock[1] .. clock[2]
        call('SET', K.parcel .. name, message, 'PX', 60000)
        message = 'p' .. name
      end
      lines[#lines + 1] = table.concat(requests, ',') .. ' ' .. message
    end
    call('PUBLISH', K.inbox .. web, table.concat(lines, '\n'))
  end
end
