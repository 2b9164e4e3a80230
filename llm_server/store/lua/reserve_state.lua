#!lua
-- Make room for a state and name its file. It replaces the older states of its conversation or documents.
-- ARGV: the shelf; its folder; a State, with no file if the shelf has a fixed set of names; the stem of
--       those names; the job; its holder; max_files; max_bytes; how long the save may take.
-- Result: {the file, or '' if it is not to be saved; the files that were given up...}
--include shelf
local shelf, state, stem = ARGV[1], cjson.decode(ARGV[3]), ARGV[4]
local max_files, max_bytes, patience = tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9])
local trash, last = K.state_trash .. shelf, state.digests[#state.digests]
state.bytes = math.ceil(state.tokens * (tonumber(call('HGET', K.state_sizes .. shelf, 'token')) or 0))
if state.bytes > max_bytes or not may_save(state, ARGV[5], ARGV[6]) then return { '' } end
if call('EXISTS', claim_of(shelf, state)) == 1 then return { '' } end

local replaced = {}
for _, digest in ipairs(state.digests) do
  for _, file in ipairs(files_holding(shelf, state.identity, digest, -1)) do
    local other = load_state(shelf, file)
    if other.digests[#other.digests] == digest and other.exact == state.exact and other.document == state.document then
      if digest == last then return { '' } end
      replaced[#replaced + 1] = other
    end
  end
end
for _, other in ipairs(replaced) do drop(shelf, other) end
if not shrink(shelf, max_files - 1, max_bytes - state.bytes) then return { '', unpack(dropped) } end

-- A name that waits to be overwritten comes first, the latest before the others.
local function free_name()
  for _, file in ipairs(call('ZREVRANGEBYSCORE', trash, now, 0)) do
    local number = tonumber(string.match(file, '^' .. string.gsub(stem, '%-', '%%-') .. '(%d+)%.'))
    if number and number < max_files and call('HEXISTS', K.state .. shelf, file) == 0 then return file end
  end
  for number = 0, max_files - 1 do
    local file = stem .. number .. '.state'
    if call('HEXISTS', K.state .. shelf, file) == 0 and not call('ZSCORE', trash, file) then return file end
  end
  return ''
end

if state.file == '' then state.file = free_name() end
if state.file ~= '' then
  keep(shelf, state, cjson.encode(state))
  call('ZADD', trash, now + patience, state.file)
  call('SET', claim_of(shelf, state), 1, 'PX', patience)
  call('HSET', K.state_folders, shelf, ARGV[2])
end
return { state.file, unpack(dropped) }
