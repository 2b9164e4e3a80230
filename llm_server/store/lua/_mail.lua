-- Messages to web processes: one line for each request, one PUBLISH for each process.
--include base
local mail = {}

-- A waiter is 's' (it streams) or 'p', then its web process in 16 characters, then JSON.
local function streams(waiter) return string.byte(waiter) == 115 end
local function web_of(waiter) return string.sub(waiter, 2, 17) end

-- kind: 'e' for events, 'z' for the last events, 'x' for a failure.
local function tell(request, waiter, kind, json)
  local web = web_of(waiter)
  local lines = mail[web] or {}
  mail[web] = lines
  lines[#lines + 1] = request .. ' ' .. kind .. json
end

local function post()
  for web, lines in pairs(mail) do call('PUBLISH', K.inbox .. web, table.concat(lines, '\n')) end
end
