#!lua flags=no-writes
-- Adds to each team its number of accounts, and the state of its budget.
-- Arguments: teams (a list of Team).
-- Result: teams, each a TeamListing (teams.py).
local script = require('store.script')
local budgets = require('accounts.budgets')

local teams = script.args().teams
for _, team in ipairs(teams) do
  local used, _, following = budgets.used(team.name, team.period)
  team.members, team.used, team.renews = redis.call('ZCARD', K.team_members .. team.name), used, following * 86400
end
return script.result({ teams = teams })
