"""Which of the keys in store/names.py a backup holds. A test fails until a new name is listed here."""

from collections.abc import Iterator

from msgspec import structs

from llm_server.store.connection import Store
from llm_server.store.names import Names

PAGE = 1000

# Copied in this order. The service goes on meanwhile, so a key comes before those that it refers to: a
# batch that is read as finished has result files by then. The ledger follows the usage that it is moved
# into, so that no request is counted twice.
STORED = (
    *("invitations", "invitation_uses", "identity"),
    *("batch", "file", "response", "response_events", "batches_expiry", "files_expiry", "responses_expiry"),
    *("document_shares", "document_cache", "key", "key_ids", "account_keys", "account", "accounts", "limits"),
    *("account_emails", "teams", "team_tokens"),
    *("usage_day", "usage", "totals", "series", "recent", "failures", "failure_groups"),
    *("ledger", "audit"),
)

# Worked out from the stored keys by rebuild.py, since a copy made at another moment would not match them.
REBUILT = (
    *("responses", "response_sizes", "responses_active", "files", "file_sizes", "batches", "batches_active"),
    *("document_caches", "document_totals", "team_members", "people", "shared_documents"),
    "account_identities",
)

# Requests under way, the state of processes and engines, sign-ins, and caches that fill again.
TRANSIENT = (
    *("queues", "queue", "account_queue", "account_load", "pool", "depth", "expected_ends", "waiting"),
    *("outages", "job", "rq_queue", "wakeups", "waiters", "joined", "large_message", "job_events", "leases"),
    *("job_copies", "event_log", "event_log_holds", "log_readers", "payload", "upload", "queued_bytes"),
    *("key_attempts", "journal", "pausable", "prefix_index", "popular_prefixes", "prefill"),
    *("devices", "listings", "launchers", "residents", "residents_version"),
    *("routes", "routed", "backends", "backend", "backends_version", "health_reports", "free", "busy"),
    *("slot_caches", "webs", "web", "inbox", "workers", "worker", "speeds", "session", "sign_ins"),
    *("in_flight", "cached", "cache_used", "cache_expiry", "cache_sizes", "cache_logs", "seen_prefixes"),
    *("snapshots", "snapshots_used", "snapshot_sizes", "snapshot_index", "snapshot_trash"),
    *("snapshot_folders", "snapshot_timings", "snapshot_lock", "document_lock", "staged", "restoring"),
)


def stored_names(names: Names) -> list[str]:
    """A name that is in no list is copied too, so that forgetting one loses nothing."""
    known = structs.asdict(names)
    unlisted = [field for field in known if field not in (*STORED, *REBUILT, *TRANSIENT)]
    return [known[field] for field in (*STORED, *unlisted)]


def lasting_names(names: Names) -> list[str]:
    """All that a restore writes."""
    return [*stored_names(names), *(getattr(names, field) for field in REBUILT)]


def is_under(key: bytes, name: str) -> bool:
    return key.startswith(name.encode()) if name.endswith(":") else key == name.encode()


def pages_of(store: Store, name: str) -> Iterator[list[bytes]]:
    """The keys that have a name. One may come twice."""
    if not name.endswith(":"):
        if store.redis.exists(name):
            yield [name.encode()]
        return
    cursor = None
    while cursor != 0:
        cursor, keys = store.redis.scan(cursor or 0, match=f"{name}*", count=PAGE)
        if keys:
            yield keys
