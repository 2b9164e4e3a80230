-- Accounting: the tree of shares. Teams and accounts without a team divide the engines, a team's accounts divide
-- its part, and an account's end users divide the account's. Requests that name no user count as one more user.
--
-- There is one tree for each pool and priority, which is called a level. A share is a table of:
--   kind, member, parent    'top', 'team', 'account' or 'user'; its name among its parent's children; that parent
--   path                    the members from the top down to it
--   weight                  what its cost is divided by
--   counter, advance        its token counter, and how much of that is only an estimate (fairness.lua)
--   floor                   where the counters of its new children start
--   queued, running         how many of its jobs wait, and how many hold a slot
local call = redis.call
local shares = {}
local TEAM = '\t' -- begins a team's member and key. Names are printable, so no account can be taken for a team.
local loaded = {} -- by level and path, read once in each script

function shares.level_of(job) return job.pool .. '|' .. job.priority end

function shares.team_key(team) return K.account_load .. TEAM .. team end

function shares.user_key(account, user) return K.account_load .. account .. '\n' .. user end

-- The root of the tree that a job, or a queue, belongs to.
function shares.top(job)
  local level = shares.level_of(job)
  if not loaded[level] then
    local key, suffix = K.pool .. job.pool, '|' .. job.priority
    local floor = tonumber(call('HGET', key, 'floor' .. suffix)) or 0
    loaded[level] = { kind = 'top', level = level, path = '', key = key, suffix = suffix, floor = floor }
  end
  return loaded[level]
end

local function read_child(parent, member, path)
  local share = { member = member, parent = parent, level = parent.level, path = path, suffix = '|' .. parent.level }
  if parent.kind == 'account' then
    share.kind, share.key = 'user', shares.user_key(parent.member, member)
  else
    share.kind, share.key = string.sub(member, 1, 1) == TEAM and 'team' or 'account', K.account_load .. member
    -- Counters compare only among siblings, so an account that changes its team starts a new one.
    share.suffix = share.suffix .. (parent.member or '')
  end
  local suffix = share.suffix
  local row = call('HMGET', share.key, 'weight',
    'counter' .. suffix, 'advance' .. suffix, 'floor' .. suffix, 'queued' .. suffix, 'running' .. suffix)
  share.weight, share.counter, share.advance = tonumber(row[1]) or 1, tonumber(row[2]) or 0, tonumber(row[3]) or 0
  share.floor, share.queued, share.running = tonumber(row[4]) or 0, tonumber(row[5]) or 0, tonumber(row[6]) or 0
  return share
end

function shares.child(parent, member)
  local path = parent.path .. '\n' .. member
  local id = parent.level .. path
  loaded[id] = loaded[id] or read_child(parent, member, path)
  return loaded[id]
end

-- A job's shares from the top down: its team's if it has one, its account's and its user's.
function shares.of(job)
  local top = shares.top(job)
  local team = job.team and shares.child(top, TEAM .. job.team)
  local account = shares.child(team or top, job.account)
  local user = shares.child(account, job.user or '')
  account.weight = job.weight
  if not team then return { account, user } end
  team.weight = job.team_weight or 1
  return { team, account, user }
end

-- Where two jobs of one level compete: their first shares that are not the same. Nil if they are one user's.
function shares.rivals(these, those)
  for i, share in ipairs(these) do
    if share ~= those[i] then return share, those[i] end
  end
end

function shares.set(share, field, value)
  share[field] = value
  call('HSET', share.key, field .. share.suffix, value)
end

function shares.save_counts(share)
  local suffix = share.suffix
  call('HSET', share.key,
    'counter' .. suffix, share.counter, 'advance' .. suffix, share.advance, 'running' .. suffix, share.running)
end

return shares
