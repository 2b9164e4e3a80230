#!lua flags=allow-oom
-- Give up the states of one document cache, of one account, or of everybody.
-- ARGV: a document cache's id, or ''; an account, or '' for all; 1 to take saved prompts; 1 to take
--       the states of document caches.
-- Result: {folder, file, folder, file, ...}
--include shelf
local document, account, prompts, documents = ARGV[1], ARGV[2], ARGV[3] == '1', ARGV[4] == '1'
local erased, result = K.state_lock .. 'erased:', {}
local LONGEST_JOB = 86400000
if document ~= '' then
  call('SET', erased .. 'document:' .. document, now, 'PX', LONGEST_JOB)
else
  if prompts then call('SET', erased .. 'prompts:' .. account, now, 'PX', LONGEST_JOB) end
  if documents then call('SET', erased .. 'documents:' .. account, now, 'PX', LONGEST_JOB) end
end
local shelves = call('HGETALL', K.state_folders)
for i = 1, #shelves, 2 do
  for _, json in ipairs(call('HVALS', K.state .. shelves[i])) do
    local state = cjson.decode(json)
    local of_kind = (state.document == '' and prompts) or (state.document ~= '' and documents)
    if of_kind and (account == '' or state.account == account) and (document == '' or state.document == document) then
      drop(shelves[i], state)
      result[#result + 1] = shelves[i + 1]
      result[#result + 1] = state.file
    end
  end
end
return result
