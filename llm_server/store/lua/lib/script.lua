-- A script's arguments and result, by name. store/scripts.py is the other side.
local script = {}
local reply = { '' }

function script.args() return cjson.decode(ARGV[1]) end

-- The bytes of an argument that Python gave as a Blob.
function script.blob(number) return ARGV[number + 1] end

-- Stands for `bytes` in the result, where Python expects a Blob. Gives nil for nil or false.
function script.attach(bytes)
  if not bytes then return nil end
  reply[#reply + 1] = bytes
  return #reply - 1
end

-- What a script returns. Empty lists among its fields are left out, since cjson would write them as objects.
function script.result(fields)
  for name, value in pairs(fields) do
    if type(value) == 'table' and next(value) == nil then fields[name] = nil end
  end
  reply[1] = next(fields) == nil and '{}' or cjson.encode(fields)
  return reply
end

return script
