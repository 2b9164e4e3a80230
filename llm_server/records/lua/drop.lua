#!lua flags=allow-oom
-- Drop records by id.
-- Arguments: ids.
-- Result: erased.
local records = require('records.records')
local script = require('store.script')

for _, id in ipairs(script.args().ids) do records.drop(id) end
return script.result({ erased = records.erased })
