"""Every Redis key. A name that ends in a colon is completed by what its comment says.

Lua scripts write `K.job`, which becomes the prefixed name when the script is linked.
List a new name in backup/contents.py, which says whether a backup holds it.
"""

from msgspec import Struct, structs


class Names(Struct, frozen=True):
    # Who may call.
    key: str = "key:"  # SHA-256 of the secret -> KeyRecord
    key_ids: str = "key-ids"  # hash: key id -> SHA-256 of the secret
    account: str = "account:"  # account -> Account
    account_keys: str = "account-keys:"  # account -> set of key ids
    accounts: str = "accounts"  # sorted set of names, all with score 0
    limits: str = "limits:"  # account -> hash of what it has used of its rate limits
    account_emails: str = "account-emails"  # hash: address in lower case -> account
    people: str = "people:"  # a frontend's account -> hash: the address or id that it sends -> account
    teams: str = "teams"  # hash: team -> Team
    team_members: str = "team-members:"  # team -> sorted set of accounts, all with score 0
    team_tokens: str = "team-tokens:"  # team -> hash of the tokens that it has used this day and month

    # Fair order. A queue is named pool|priority|route|unfit backends; see scheduler/lua/lib/queues.lua.
    queues: str = "lines"  # sorted set: queue -> priority
    queue: str = "line:"  # queue and a share's path -> sorted set of its children, or of a user's jobs
    account_queue: str = "lane:"  # queue|account -> sorted set: job -> time of arrival
    account_load: str = "load:"  # account, team or end user -> hash: counts of jobs, token counters, stats
    pool: str = "pool:"  # pool -> hash: jobs waiting, counter floors, job stats
    depth: str = "depth:"  # pool -> sorted set: account -> jobs waiting, over its weight
    expected_ends: str = "ends:"  # pool -> sorted set: running job -> when it should end
    waiting: str = "waiting"  # sorted set: job -> when it has waited too long
    outages: str = "outages"  # hash: queue -> since when it has had no backend

    # Jobs, and the requests that wait on them.
    job: str = "rq:job:"  # job -> hash, as scheduler/job.py has it
    job_copies: str = "job-copies"  # hash: job -> its Job, for when its own hash has been lost
    journal: str = "journal:"  # fencing token, or the id of a paused job -> list of Progress
    pausable: str = "pausable:"  # pool -> set of the running jobs that their workers offer to pause
    rq_queue: str = "rq:queue:"  # backend -> RQ's list of jobs that have a slot
    wakeups: str = "bell:"  # backend -> list: an item for each of those jobs, which idle workers block on
    waiters: str = "waiters:"  # job -> hash: request -> where to send its events
    joined: str = "joined"  # set of the jobs that a second request has joined
    large_message: str = "parcel:"  # request:time -> a message too large to publish; expires
    job_events: str = "log:"  # job -> list of the events after its event log, for those who join late
    event_log: str = "event-log:"  # job -> list: a long reply in pieces; see store/lua/lib/event_log.lua
    event_log_holds: str = "event-log-holds:"  # job -> how many hold its event log
    log_readers: str = "log-readers:"  # web process -> hash: request -> the event log that it holds
    payload: str = "payload:"  # job -> list: a large payload in pieces
    upload: str = "upload:"  # job -> hash, while that list is being written
    queued_bytes: str = "queued-bytes"  # hash: "direct|" or "batch|" and an account -> bytes of its payloads
    leases: str = "leases"  # sorted set: job -> when its slot is taken back

    # Backends and processes.
    routes: str = "routes"  # hash: model -> its backends
    routed: str = "routed"  # sorted set: model -> when a web process last named it
    backends: str = "backends"  # sorted set: backend -> when a worker last checked it
    backend: str = "backend:"  # backend -> hash: health, slots, EngineInfo
    backends_version: str = "backends-version"  # changes with any EngineInfo
    health_reports: str = "vouched:"  # backend -> sorted set: worker -> until when it says that it is up
    free: str = "free:"  # backend -> sorted set: slot -> since when
    busy: str = "busy:"  # backend -> hash: slot -> job
    slot_caches: str = "holds:"  # backend -> hash: slot -> the scope and prefixes that it has cached
    prefix_index: str = "prefixes:"  # backend -> sorted set: prefix digest -> its last use, in tokens
    prefill: str = "prefill:"  # backend -> hash: job with no token yet -> the tokens that it has to read
    popular_prefixes: str = "popular:"  # pool -> sorted set: prefix digest -> tokens that followed it
    webs: str = "webs"  # sorted set: web process -> when it counts as dead
    web: str = "web:"  # web process -> hash: request -> job
    inbox: str = "inbox:"  # web process -> the channel of its events
    workers: str = "workers"  # sorted set: worker -> when it counts as dead
    worker: str = "worker:"  # worker -> WorkerRecord

    # Devices, and the backends that are loaded on them. See scheduler/lua/lib/residents.lua.
    devices: str = "devices"  # hash: device -> its memory, its launcher, and its recent loads
    listings: str = "listings"  # hash: device -> Listing, with the addresses and key of its engines
    launchers: str = "launchers"  # sorted set: launcher -> when it counts as dead
    residents: str = "residents"  # hash: backend -> Resident
    residents_version: str = "residents-version"  # changes with any phase or Listing

    # The response cache. An entry is named by the SHA-256 of its request.
    in_flight: str = "flight:"  # entry -> the job that is making it
    cached: str = "cached:"  # entry -> hash: events, usage, account
    cache_logs: str = "cache-logs"  # hash: entry -> the event log that it holds, if it is long
    cache_used: str = "cache-used"  # sorted set: entry -> last use
    cache_expiry: str = "cache-expiry"  # sorted set: entry -> when it expires
    cache_sizes: str = "cache-sizes"  # hash: entry -> bytes, and "total"

    # What happened.
    ledger: str = "ledger"  # list of LedgerEntry, not yet aggregated
    usage: str = "usage:"  # "days" -> sorted set of days; "ranks:" and a day -> accounts by engine time
    usage_day: str = "usage-day:"  # version:day -> hash: account -> its usage by model and team
    totals: str = "totals"  # hash: model|counter -> amount
    series: str = "series:"  # step:start -> hash of counters; "sampled" -> when last; both expire
    recent: str = "recent"  # sorted set: LedgerEntry of a success -> time
    failures: str = "failures:"  # log -> sorted set of failed requests, see usage/lua/lib/recent.lua
    failure_groups: str = "failure-groups:"  # log -> sorted set: group -> its size
    speeds: str = "speeds"  # hash: backend -> Speed

    # Signing in, and the admin pages.
    identity: str = "identity:"  # id -> Identity
    account_identities: str = "account-identities:"  # account -> set of identity ids
    invitations: str = "invitations"  # hash: id -> Invitation
    invitation_uses: str = "invitation-uses"  # hash: id -> how many have joined by it
    session: str = "session:"  # key or identity id -> sorted set: SHA-256 of a token -> when it expires
    sign_ins: str = "sign-ins:"  # SHA-256 of an address -> its failed attempts
    key_attempts: str = "key-attempts:"  # SHA-256 of a maker and attempt -> sorted set: key id -> time
    audit: str = "audit"  # sorted set: Action -> time

    # Saved prompts and document caches.
    # A store is one folder of KV snapshots, named by SnapshotStore.id.
    seen_prefixes: str = "seen:"  # an engine's identity -> sorted set of prefix digests
    snapshots: str = "state:"  # store -> hash: file -> Snapshot
    snapshots_used: str = "states:"  # store -> sorted set: file -> last use
    snapshot_sizes: str = "state-sizes:"  # store -> hash: total bytes, and bytes a token
    snapshot_index: str = "state-owners:"  # store -> sorted set: the index from prefix to file
    snapshot_trash: str = "state-trash:"  # store -> sorted set: file -> when to erase it
    snapshot_folders: str = "state-folders"  # hash: store -> path
    snapshot_timings: str = "state-gain:"  # backend and identity -> hash of measured times
    snapshot_lock: str = "state-lock:"  # saves under way, erasures, wrong folders, borrowed slots
    document_cache: str = "document-cache:"  # account and name -> DocumentCache
    document_caches: str = "document-caches:"  # account -> hash: name -> summary
    document_totals: str = "document-totals"  # hash: account -> bytes
    document_shares: str = "document-shares"  # hash: account and name -> Share
    shared_documents: str = "shared-documents:"  # a team, or nothing for everyone -> hash: name -> Share
    document_lock: str = "document-lock:"  # account and name -> the lock held while it changes

    staged: str = "staged:"  # a random name -> a large value that a script is about to store; expires

    # Responses, files and batches.
    response: str = "response:"  # id -> hash, see records/lua/lib/records.lua
    responses: str = "responses:"  # account -> sorted set of ids, all with score 0
    response_sizes: str = "response-sizes:"  # account -> hash: what it uses of its quota
    response_events: str = "response-events:"  # id -> list of a background response's events
    responses_active: str = "responses-active"  # sorted set: id -> when its driver's lease ends
    responses_expiry: str = "responses-expiry"  # sorted set: id -> when it is dropped
    # Files and batches are kept as responses are.
    file: str = "file:"
    files: str = "files:"
    file_sizes: str = "file-sizes:"
    files_expiry: str = "files-expiry"
    batch: str = "batch:"
    batches: str = "batches:"
    batches_active: str = "batches-active"
    batches_expiry: str = "batches-expiry"

    restoring: str = "restoring"  # set of the keys that a restore has gone through; exists while it runs

    def prefixed(self, prefix: str) -> "Names":
        return Names(*[prefix + name for name in structs.astuple(self)])
