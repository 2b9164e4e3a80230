"""Work that is reused: replies, KV snapshots and document caches."""
