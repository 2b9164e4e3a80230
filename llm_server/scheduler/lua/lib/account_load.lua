-- Accounting: how many jobs each account has, and how many of them hold a slot.
-- Its hash, its team's and its end users' also hold their shares (shares.lua), and last as long as this says.
local shares = require('scheduler.shares')
local call = redis.call
local account_load = {}
local IDLE_MS = 600000 -- how long the token counters and job stats of an account or a team without jobs are kept

local function keep(key, ...)
  if call('HINCRBY', key, 'jobs', 1) == 1 then call('PERSIST', key) end
  call('HSET', key, ...)
end

local function let_go(key)
  if call('HINCRBY', key, 'jobs', -1) == 0 then call('PEXPIRE', key, IDLE_MS) end
end

function account_load.add_job(job)
  if job.team then keep(shares.team_key(job.team), 'weight', job.team_weight or 1) end
  keep(K.account_load .. job.account, 'weight', job.weight, 'max_running', job.max_running)
  call('HINCRBY', shares.user_key(job.account, job.user or ''), 'jobs', 1)
end

function account_load.remove_job(job)
  if job.team then let_go(shares.team_key(job.team)) end
  let_go(K.account_load .. job.account)
  -- Anybody can invent end users, so nothing is kept of one that has no job.
  local user_key = shares.user_key(job.account, job.user or '')
  if call('HINCRBY', user_key, 'jobs', -1) <= 0 then call('DEL', user_key) end
end

function account_load.count_running(job, step) call('HINCRBY', K.account_load .. job.account, 'running', step) end

-- Returns how many jobs of the account hold a slot, and how many may; 0 is no limit.
function account_load.running(account)
  local row = call('HMGET', K.account_load .. account, 'running', 'max_running')
  return tonumber(row[1]) or 0, tonumber(row[2]) or 0
end

-- `max_running` overrides the limit that the account's last job came with.
function account_load.may_run(account, max_running)
  if max_running == 0 then return true end
  local running, limit = account_load.running(account)
  limit = max_running or limit
  return limit == 0 or running < limit
end

return account_load
