std = "lua51"
max_line_length = 120
-- K and CONST are filled in when a script is linked: see llm_server/store/linker.py.
read_globals = { "redis", "cjson", "ARGV", "K", "CONST" }
