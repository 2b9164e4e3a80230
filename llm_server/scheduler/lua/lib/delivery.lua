-- The end of a job as its requests see it: their last message, the response cache, the limits and the ledger.
local event_log = require('store.event_log')
local ledger = require('usage.ledger')
local limits = require('accounts.limits')
local replies = require('cache.replies')
local account_load = require('scheduler.account_load')
local jobs = require('scheduler.jobs')
local messages = require('scheduler.messages')
local payloads = require('scheduler.payloads')
local waiters = require('scheduler.waiters')
local call = redis.call
local delivery = {}

-- Only `states.finalize` calls this, and says what the arguments are.
function delivery.conclude(job, failure, outcome, unsent, unlogged)
  if job.store and not failure then replies.store(job, unlogged, outcome) end
  limits.settle(job, outcome.prompt + outcome.completion)
  account_load.remove_job(job)
  payloads.remove(job)
  jobs.stop_sharing(job)
  local log_and_last = job.log and unlogged and cjson.encode(job.log) .. ' ' .. unlogged
  for _, waiter in ipairs(waiters.all(job.id)) do
    if failure then
      messages.send(waiter.web, waiter.request, CONST.FAILURE, cjson.encode(failure))
    elseif job.log and not waiter.streams then
      event_log.add_reader(job.id, waiter.web, waiter.request)
      messages.send(waiter.web, waiter.request, CONST.LOG_AND_LAST_EVENTS, log_and_last)
    else
      messages.send(waiter.web, waiter.request, CONST.LAST_EVENTS, waiter.streams and unsent or unlogged)
    end
    waiters.remove(job.id, waiter)
    local usage = (not failure or waiter.request == job.request) and outcome or ledger.NO_USAGE
    ledger.record(waiter.request, waiters.requester(waiter), job, failure, usage)
  end
  -- The account that started the job pays for it, even if its request did not stay.
  if job.starter then ledger.record(job.request, job.starter, job, job.starter.failure, outcome) end
  if job.priorities then call('SREM', K.joined, job.id) end
  if job.log then event_log.release(job.id) end
  call('DEL', K.job_events .. job.id)
  jobs.delete(job)
end

return delivery
