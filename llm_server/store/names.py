"""Every Redis key. A name that ends in a colon is completed by what its comment says.

Lua scripts write `K.job`, which becomes the prefixed name when the script is loaded.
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

    # Fair order. A line holds the jobs of one pool, priority, model and set of unfit backends.
    lines: str = "lines"  # sorted set: line -> priority
    line: str = "line:"  # line -> sorted set: account -> counter
    lane: str = "lane:"  # line|account -> sorted set: job -> time of arrival
    load: str = "load:"  # account -> hash: its jobs, counters and pace
    pool: str = "pool:"  # pool -> hash: jobs waiting, counter floors, pace
    depth: str = "depth:"  # pool -> sorted set: account -> jobs waiting, over its weight
    ends: str = "ends:"  # pool -> sorted set: running job -> when it should end
    waiting: str = "waiting"  # sorted set: job -> when it stops waiting
    outages: str = "outages"  # hash: line -> since when it has had no backend

    # Jobs, and the requests that wait on them.
    job: str = "rq:job:"  # job -> hash: RQ's fields and ours
    queue: str = "rq:queue:"  # backend -> RQ's list of jobs that have a slot
    bell: str = "bell:"  # backend -> list: an item for each of those jobs, which idle workers block on
    waiters: str = "waiters:"  # job -> hash: request -> where to send its events
    joined: str = "joined"  # set of the jobs that a second request has joined
    parcel: str = "parcel:"  # request:time -> a message too large to publish; expires
    log: str = "log:"  # job -> list of its events so far, for those who join late
    leases: str = "leases"  # sorted set: job -> when its slot is taken back

    # Backends and processes.
    routes: str = "routes"  # hash: model -> its backends
    routed: str = "routed"  # sorted set: model -> when a web process last named it
    backends: str = "backends"  # sorted set: backend -> when a worker last checked it
    backend: str = "backend:"  # backend -> hash: health, slots, EngineInfo
    backends_version: str = "backends-version"  # changes with any EngineInfo
    vouched: str = "vouched:"  # backend -> sorted set: worker -> until when it says that it is up
    free: str = "free:"  # backend -> sorted set: slot -> since when
    busy: str = "busy:"  # backend -> hash: slot -> job
    holds: str = "holds:"  # backend -> hash: slot -> the scope and prefixes that it has cached
    webs: str = "webs"  # sorted set: web process -> when it counts as dead
    web: str = "web:"  # web process -> hash: request -> job
    inbox: str = "inbox:"  # web process -> the channel of its events
    workers: str = "workers"  # sorted set: worker -> when it counts as dead
    worker: str = "worker:"  # worker -> WorkerRecord

    # The response cache. An entry is named by the SHA-256 of its request.
    flight: str = "flight:"  # entry -> the job that is making it
    cached: str = "cached:"  # entry -> hash: events, usage, account
    cache_used: str = "cache-used"  # sorted set: entry -> last use
    cache_expiry: str = "cache-expiry"  # sorted set: entry -> when it expires
    cache_sizes: str = "cache-sizes"  # hash: entry -> bytes, and "total"

    # What happened.
    ledger: str = "ledger"  # list of Entry, not yet added to the figures
    usage: str = "usage:"  # "days" -> sorted set of days; "ranks:" and a day -> accounts by engine time
    usage_day: str = "usage-day:"  # version:day -> hash: account -> its usage by model
    totals: str = "totals"  # hash: model|counter -> amount
    series: str = "series:"  # step:start -> hash of counters; "sampled" -> when last; both expire
    recent: str = "recent"  # sorted set: Entry -> time
    speeds: str = "speeds"  # hash: backend -> Speed

    # The admin pages.
    session: str = "session:"  # key id -> sorted set: SHA-256 of a token -> when it expires
    sign_ins: str = "sign-ins:"  # SHA-256 of an address -> its failed attempts
    audit: str = "audit"  # sorted set: Action -> time

    # Saved prompts and document caches.
    # A shelf is one folder of saved states.
    seen: str = "seen:"  # an engine's identity -> sorted set of prefix digests
    state: str = "state:"  # shelf -> hash: file -> State
    states: str = "states:"  # shelf -> sorted set: file -> last use
    state_sizes: str = "state-sizes:"  # shelf -> hash: total bytes, and bytes a token
    state_owners: str = "state-owners:"  # shelf -> the index from prefix to file
    state_trash: str = "state-trash:"  # shelf -> sorted set: file -> when to erase it
    state_folders: str = "state-folders"  # hash: shelf -> path
    state_gain: str = "state-gain:"  # backend and identity -> hash of measured times
    state_lock: str = "state-lock:"  # saves under way, marks of erasure, borrowed slots
    document_cache: str = "document-cache:"  # account and name -> DocumentCache
    document_caches: str = "document-caches:"  # account -> hash: name -> summary
    document_totals: str = "document-totals"  # hash: account -> bytes
    document_lock: str = "document-lock:"  # account and name -> who is changing it

    # Responses, files and batches.
    response: str = "response:"  # id -> hash, as lua/_record.lua has it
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

    def prefixed(self, prefix: str) -> "Names":
        return Names(*[prefix + name for name in structs.astuple(self)])
