"""The connection to Redis, the loading of Lua scripts, and the names of keys."""
