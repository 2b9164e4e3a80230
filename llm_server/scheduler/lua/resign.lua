#!lua flags=allow-oom
-- A launcher is leaving. Its backends get no more jobs.
-- Arguments: launcher.
local script = require('store.script')
local dispatch = require('scheduler.dispatch')
local loading = require('scheduler.loading')
local messages = require('scheduler.messages')

loading.abandon(script.args().launcher)
dispatch.all()
messages.flush()
