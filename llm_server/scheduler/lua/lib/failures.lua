-- The failures with which scripts end requests. Their texts are in scheduler/failures.py.
local failures = {
  CLIENT_LEFT = CONST.CLIENT_LEFT,
  JOB_LOST = CONST.JOB_LOST,
  MODEL_LOADED = CONST.MODEL_LOADED,
  NO_BACKEND = CONST.NO_BACKEND,
  WEB_LOST = CONST.WEB_LOST,
  WORKER_LOST = CONST.WORKER_LOST,
}

function failures.evicted(retry_ms)
  local template = CONST.EVICTED
  return { status = template.status, code = template.code, message = template.message, retry_after = retry_ms / 1000 }
end

function failures.not_loaded(cause)
  local template = CONST.NOT_LOADED
  local message = string.format(template.message, cause)
  return { status = template.status, code = template.code, message = message, retry_after = template.retry_after }
end

function failures.queue_timeout(max_wait_ms, is_loading)
  local template = is_loading and CONST.STILL_LOADING or CONST.QUEUE_TIMEOUT
  local message = string.format(template.message, max_wait_ms / 1000)
  return { status = template.status, code = template.code, message = message, retry_after = template.retry_after }
end

return failures
