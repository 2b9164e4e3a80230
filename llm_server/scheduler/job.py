"""The job: all that the scheduler knows of a piece of work, which is none of its text (that is payload.py).

A job is the hash `Names.job`, with these fields:

    job        a Job, as JSON
    data       its JobPayload, in the form in which RQ stores a job, unless that is in pieces
    slot       Job.slot
    holder     the fencing token of the attempt that runs it
    shared     1 if other requests may join it
    sent       set once a client has seen some of the reply, after which it cannot start again
    cancelled  set once nobody waits for it while it runs
    root       Job.root

The last five stand apart from the JSON because the path of each token reads them.
lua/lib/states.lua has one function for each change of state. Times are in milliseconds, by Redis's clock.
"""

from typing import Literal

from msgspec import Struct

from llm_server.generation import Prefix
from llm_server.scheduler.failures import Failure

BATCH_PRIORITY = -1000  # below every tier's

# A whole number from the settings, which put no bound on it. Lua writes a large one back as a float: 1e+15.
Limit = float

JobState = Literal[
    "new",  # not yet admitted
    "waiting",  # in a queue
    "leased",  # it has a slot, and is on its backend's RQ queue
    "running",  # a worker has taken it
    "paused",  # it has begun, and is in a queue to go on
    "gathering",  # it has done its own choices, and its parts have not all ended
    "finished",  # never stored: a job that ends is deleted
]


class CacheBounds(Struct, frozen=True):
    ttl: int
    max_entries: Limit
    max_bytes: Limit


class EventLog(Struct, frozen=True):
    """The start of a long reply: so many pieces of a list (store/lua/lib/event_log.lua)."""

    name: str
    pieces: int


class Requester(Struct, frozen=True):
    """Who sent a request that waits on a job."""

    account: str
    key: str
    created: int
    priority: int
    cache: Literal["miss", "bypass", "shared"]
    max_wait: int | None = None  # a batch line has none
    asked_model: str = ""  # these three are the Admission's
    prepared_ms: int = 0
    ignored_fields: str = ""
    failure: Failure | None = None  # why it left before the job ended


class Tokens(Struct, frozen=True):
    prompt: int
    completion: int
    cached: int


class Offer(Struct, frozen=True):
    """A worker's word that a running job could give its slot up."""

    # Inside the reply that is under way, only between two choices, or by doing the present choice again.
    kind: Literal["inside", "between", "restart"]
    long_turn: bool  # it has run long enough to yield to a job that has begun too
    choices_left: int  # with the one under way


class Match(Struct, frozen=True):
    """The longest prefix of a job's prompt that its backend had read before (lua/lib/prefix_index.lua)."""

    share: float  # of the prompt
    age: float  # in tokens


class Job(Struct, kw_only=True, omit_defaults=True):
    """A limit of 0 is no limit."""

    # Whose it is.
    id: str
    request: str  # the request that made it
    account: str
    key: str
    team: str = ""
    user: str = ""  # a digest of the end user that the request names

    # Where it can run.
    model: str
    pool: str
    unfit: str  # the model's backends that cannot run it, or have failed it, each followed by a comma
    prefixes: str  # of its prompt: "digest:tokens ...", longest first
    embeds: bool = False

    # Its size, in tokens.
    prompt: int  # estimated
    output: int  # at most
    reserved: int  # held against the account's limits until it ends

    # Its payload, which admission.py measures.
    bytes: int = 0
    payload_pieces: int = 0  # if it is too large to come with the job

    # Its account's share and limits.
    priority: int
    weight: float
    team_weight: float = 1
    slack: Limit  # by how many tokens fair order may bend for a prefix that a slot holds
    per_minute: Limit
    per_day: Limit
    max_running: Limit
    team_budget: Limit = 0  # tokens in each team_period
    team_period: Literal["day", "month", ""] = ""
    batch: bool = False

    # The response cache.
    entry: str = ""  # its name there
    share: bool = False  # identical requests may join it
    store: CacheBounds | None = None  # set if its reply is to be cached

    # Pausing and spreading.
    unpausable: bool = False  # once begun, it runs to its end
    whole_only: bool = False  # its events are not kept for a stream to join it
    choices_step: int | None = None  # its choices may go to other slots, in groups of so many
    choices_start: int = 0
    choices_end: int | None = None  # none: to the last
    choices_left: int | None = None  # none if that is not known, as after its worker was lost

    # The rest is set by the scheduler. From admission:
    state: JobState = "new"
    route: str = ""  # its model's backends, with commas between
    created: int = 0
    arrival: str = ""  # in microseconds; it orders an account's jobs
    decay: float = 0  # of its account's debt of tokens; see accounts/lua/lib/limits.lua

    # While it waits:
    deadline: int | None = None  # when the first of its requests has waited too long
    forecast: float | None = None  # its estimated wait, kept in order to learn from the true one
    passed: int = 0  # how often it has been passed over for another job's prefix

    # From its latest lease:
    backend: str = ""
    slot: str = ""
    started: int = 0
    match: Match | None = None
    backlog: int | None = None  # the tokens that its backend had yet to read before its own
    charged: float = 0  # the cost that its account has been charged in advance

    # Once its reply has outgrown one piece:
    log: EventLog | None = None
    log_bytes: int = 0

    # From its worker's reports, and from pauses:
    offer: Offer | None = None
    paid: float = 0  # the cost that its account has been charged for good
    journal: str = ""  # its journal's name
    has_journal: bool = False  # that had pieces when it last changed hands
    reported: Tokens | None = None  # until the last report of the attempt that runs it
    logged: bool = False  # it has added to the event log
    used: Tokens | None = None  # until its last pause
    paused_prefix: Prefix | None = None  # names its prompt with the reply until then
    began: int = 0  # when it first had a slot
    first: int | None = None  # from then to its first token
    ran_ms: int = 0  # on slots that it has given back
    pauses: int = 0
    paused_at: int = 0
    paused_ms: int = 0
    resume_ms: int = 0  # what its pauses have cost in engine time

    # Once its choices have been spread over several slots (lua/lib/parts.lua):
    root: str = ""  # on a part: the job that it was split from
    parts: tuple[str, ...] | None = None  # on the root: itself and its parts, until each has ended
    parts_made: int = 0
    total: Tokens | None = None  # of those that have ended
    failure: Failure | None = None  # the first among them

    # From attempts that failed:
    failures: int = 0
    restarted: int = 0
    furthest: int = 0  # the most tokens that it had written at a fault
    failed_on: tuple[str, ...] = ()  # the backends that were up and failed it

    # Once other requests have joined it:
    priorities: dict[int, int] | None = None  # how many wait at each priority
    starter: Requester | None = None  # the request that made it, if that has left
