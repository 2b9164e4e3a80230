"""The job that a prepared request becomes: what it may reuse, what it reserves, and its priority."""

import hashlib
import time
from collections.abc import Collection

import msgspec
from msgspec import Struct

from llm_server.accounts.callers import Caller
from llm_server.accounts.reservation import reservation
from llm_server.config import DAY, Config
from llm_server.generation import Work, new_id
from llm_server.pipeline.catalog import Model
from llm_server.pipeline.preferences import fit_to_engines, listed
from llm_server.pipeline.resolving import Resolved
from llm_server.prompt.continuation import may_continue
from llm_server.prompt.prefixes import prefixes
from llm_server.prompt.prepare import Prepared
from llm_server.runtime.pacing import before_pass_over
from llm_server.scheduler.admission import Admission
from llm_server.scheduler.job import BATCH_PRIORITY, CacheBounds, Job
from llm_server.scheduler.payload import VERSION, JobPayload
from llm_server.usage.ledger import MAX_NAME_CHARS

_CACHE_KEY_VERSION = 1  # raise it when the same Work comes to mean another reply
SHORT_PROMPT_TOKENS = 256

_canonical = msgspec.json.Encoder(order="deterministic").encode


def new_request_id() -> str:
    return new_id("req_")


class Delivery(Struct, frozen=True):
    """How a reply is wanted, which never changes what it says."""

    request_id: str = msgspec.field(default_factory=new_request_id)
    stream: bool = False
    read_cache: bool = True
    write_cache: bool = True
    batch: bool = False  # runs only on slots that nobody else wants, outside the limits for each minute
    patient: bool = False  # no client is connected, so it may wait a day for a slot
    keeps_prompt: bool = False  # the Reply is to have what was prepared for the engine
    arrived: float = msgspec.field(default_factory=time.monotonic)


def scope_of(caller: Caller, user: str, config: Config) -> str:
    """Names those who may reuse one another's work. Callers without a key are never trusted with others'."""
    shared = config.cache.scope == "global" and not caller.anonymous
    return hashlib.sha256(b"" if shared else _canonical((caller.account.name, user))).hexdigest()[:16]


def _digest_of_user(user: str) -> str:
    return user and hashlib.sha256(_canonical(user)).hexdigest()[:16]


def admission_for(
    resolved: Resolved,
    prepared: Prepared,
    caller: Caller,
    delivery: Delivery,
    config: Config,
    refused: Collection[str] = (),
) -> tuple[Admission, JobPayload]:
    """`refused` has the preferences for which an engine has turned this request down."""
    request, model, opening = resolved.request, resolved.model, resolved.opening
    fitted = fit_to_engines(prepared.work, model, refused)
    work, tier, cache = fitted.work, caller.tier, config.cache
    user, team = request.user or caller.user, caller.team
    scope = scope_of(caller, user, config)
    prompt_prefixes, documents = prefixes(work, f"{scope} {model.name}"), None
    if opening:
        own = opening.prefixes(request, model, scope)
        prompt_prefixes, documents = own + prompt_prefixes, opening.for_worker(request, model)
    choices = len(work.calls) * work.n if work.task == "generate" else 0
    per_minute = 0 if delivery.batch else tier.tokens_per_minute or 0
    per_day, budget = tier.tokens_per_day or 0, team.budget if team else 0
    tokens = reservation(
        prepared.prompt_tokens,
        choices,
        prepared.max_tokens,
        stated=request.max_tokens is not None,
        per_minute=per_minute,
        per_day=min(per_day or budget, budget or per_day),
    )
    job = Job(
        id=new_id(""),
        request=delivery.request_id,
        account=caller.account.name,
        key=caller.key.id if caller.key else "",
        user=_digest_of_user(user),
        model=model.name,
        pool=model.route.pool,
        unfit=fitted.unfit,
        prefixes=" ".join([f"{each.digest}:{each.tokens}" for each in reversed(prompt_prefixes)]),
        prompt=prepared.prompt_tokens,
        output=choices * prepared.max_tokens,
        reserved=tokens.reserved,
        priority=BATCH_PRIORITY if delivery.batch else tier.priority,
        weight=tier.weight,
        slack=cache.affinity_slack_tokens,
        per_minute=per_minute,
        per_day=per_day,
        max_running=tier.max_running or 0,
        batch=delivery.batch,
        embeds=work.task != "generate",
    )
    if team:
        job.team, job.team_weight = team.name, team.weight
        job.team_budget, job.team_period = budget, team.period
    if _cacheable(work, caller, delivery, config):
        job.entry = _cache_key(work, scope, model)
        # An audio file is deleted when its own request ends, so no other request may depend on it.
        job.share = delivery.read_cache and cache.dedupe_inflight and not work.audio
        job.store = CacheBounds(max(1, round(cache.ttl_seconds * 1000)), cache.max_entries, cache.max_bytes)
    # A stream can join only a job whose events go out as they come, and those of one choice at a time.
    live = delivery.stream or (job.share and choices == 1 and not delivery.batch)
    job.whole_only = not live
    if config.limits.pausing:
        _allow_pausing(job, work, model)
    admission = Admission(
        job=job,
        needed_tokens=tokens.needed,
        read_cache=bool(job.entry) and delivery.read_cache,
        max_waiting=tier.max_waiting or 0,
        max_queue=config.limits.max_queue,
        max_queued_bytes=config.limits.max_queued_bytes,
        max_wait=round((DAY if delivery.patient else config.limits.max_wait_seconds) * 1000),
        asked_model="" if request.model == model.name else request.model[:MAX_NAME_CHARS],
        ignored_fields=listed((*request.ignored, *fitted.ignored)),
        prepared_ms=int((time.monotonic() - delivery.arrived) * 1000),
    )
    payload = JobPayload(
        VERSION,
        work,
        model.name,
        caller.account.name,
        scope,
        prompt_prefixes,
        prepared.prompt_tokens,
        live=live,
        batch=delivery.batch,
        whole=not delivery.stream or job.store is not None,
        save_prompt=bool(request.prompt_cache_key),
        documents=documents,
        strict_fields=model.config.strict_fields,
        audio_file=request.audio_file,
    )
    return admission, payload


def _allow_pausing(job: Job, work: Work, model: Model) -> None:
    call = work.calls[0]
    continuable = may_continue(call) and bool(model.counters or not call.messages)
    job.unpausable = work.task == "generate" and not job.batch and not continuable
    if (choices := len(work.calls) * work.n) > 1:
        job.choices_end = job.choices_left = choices
        # Each slot reads the prompt for itself, so the choices of a long prompt stay together.
        job.choices_step = 1 if job.prompt < SHORT_PROMPT_TOKENS * len(work.calls) else work.n


def _cache_key(work: Work, scope: str, model: Model) -> str:
    identity = sorted({engine.info.fingerprint for engine in model.engines})
    # Only keys that are text can be put in order, and logit_bias has numbers.
    plain = msgspec.to_builtins(work, str_keys=True)
    encoded = _canonical((_CACHE_KEY_VERSION, scope, model.name, identity, plain))
    before_pass_over(len(encoded))
    return hashlib.sha256(encoded).hexdigest()


def _cacheable(work: Work, caller: Caller, delivery: Delivery, config: Config) -> bool:
    cache = config.cache
    if cache.policy == "off" or caller.anonymous or not delivery.write_cache:
        return False
    if delivery.stream and not cache.stream_cache:
        return False
    sampling = work.calls[0].sampling
    return (
        cache.policy == "always"
        or work.task in ("embed", "rerank")
        or sampling.temperature == 0
        or sampling.seed is not None
    )
