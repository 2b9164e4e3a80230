"""The terms on which a request runs: what it may reuse, what it reserves, and its priority."""

import hashlib

import msgspec
from msgspec import Struct

from llm_server.catalog import Model
from llm_server.config import DAY, Config, LimitsConfig
from llm_server.documents import Opening
from llm_server.errors import invalid
from llm_server.generation import Request, Work, new_id
from llm_server.prompt.prefixes import prefixes
from llm_server.prompt.prepare import Prepared
from llm_server.store.admission import BATCH_PRIORITY, Admission, CacheBounds
from llm_server.store.callers import Caller
from llm_server.store.orders import VERSION, Documents, Order

# What is reserved for a reply with no max_tokens. Its real length is settled afterwards, so an account
# that writes more goes into debt; reserving the whole context would refuse most such requests.
USUAL_REPLY_TOKENS = 1024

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


def check_messages(count: int, limits: LimitsConfig) -> None:
    _check_limit("messages", count, "max_messages", limits.max_messages)


def check_size(request: Request, limits: LimitsConfig) -> None:
    check_messages(len(request.messages), limits)
    _check_limit("n", request.n, "max_n", limits.max_n)
    inputs = "input" if request.task == "embed" else "prompt"
    _check_limit(inputs, len(request.prompts), "max_inputs", limits.max_inputs)


def _check_limit(param: str, size: int, limit: str, most: int) -> None:
    if size > most:
        raise invalid(f"'{param}' comes to {size}, and the limit ({limit}) is {most}.", param)


def scope_of(caller: Caller, user: str, config: Config) -> str:
    """Names those who may reuse one another's work. Callers without a key are never trusted with others'."""
    shared = config.cache.scope == "global" and not caller.anonymous
    return hashlib.sha256(b"" if shared else _canonical((caller.account.name, user))).hexdigest()[:16]


def terms_of(
    request: Request,
    prepared: Prepared,
    model: Model,
    caller: Caller,
    delivery: Delivery,
    config: Config,
    opening: Opening | None = None,
) -> tuple[Admission, Order]:
    work, tier, cache = prepared.work, caller.tier, config.cache
    scope = scope_of(caller, request.user, config)
    marks, documents = prefixes(work, f"{scope} {model.name}"), None
    if opening:
        own = opening.prefixes(request, model, scope)
        marks, documents = own + marks, Documents(opening.cache.summary.id, len(own))
    choices = len(work.calls) * work.n if work.task == "generate" else 0
    per_minute = 0 if delivery.batch else tier.tokens_per_minute or 0
    reply_tokens = prepared.max_tokens
    if request.max_tokens is None:
        reply_tokens = min(
            reply_tokens,
            *filter(None, (USUAL_REPLY_TOKENS, per_minute // 4, (tier.tokens_per_day or 0) // 4)),
        )
    admission = Admission(
        id=new_id(""),
        request=delivery.request_id,
        account=caller.account.name,
        key=caller.key.id if caller.key else "",
        model=model.name,
        pool=model.route.pool,
        unfit=model.unfit_for(work),
        prefixes=" ".join([f"{mark.digest}:{mark.tokens}" for mark in reversed(marks)]),
        prompt=prepared.prompt_tokens,
        output=choices * prepared.max_tokens,
        reserved=prepared.prompt_tokens + choices * reply_tokens,
        priority=BATCH_PRIORITY if delivery.batch else tier.priority,
        weight=tier.weight,
        slack=cache.affinity_slack_tokens,
        per_minute=per_minute,
        per_day=tier.tokens_per_day or 0,
        max_running=tier.max_running or 0,
        max_waiting=tier.max_waiting or 0,
        max_queue=config.limits.max_queue,
        max_wait=round((DAY if delivery.patient else config.limits.max_wait_seconds) * 1000),
        batch=delivery.batch,
        embeds=work.task == "embed",
    )
    if _cacheable(work, caller, delivery, config):
        identity = sorted({engine.info.fingerprint for engine in model.engines})
        # Only keys that are text can be put in order, and logit_bias has numbers.
        plain = msgspec.to_builtins(work, str_keys=True)
        admission.entry = hashlib.sha256(
            _canonical((VERSION, scope, model.name, identity, plain))
        ).hexdigest()
        admission.read = delivery.read_cache
        admission.share = delivery.read_cache and cache.dedupe_inflight
        admission.store = CacheBounds(
            max(1, round(cache.ttl_seconds * 1000)), cache.max_entries, cache.max_bytes
        )
    order = Order(
        VERSION,
        work,
        model.name,
        caller.account.name,
        scope,
        marks,
        prepared.prompt_tokens,
        live=delivery.stream or admission.share,
        whole=not delivery.stream or admission.store is not None,
        save_prompt=bool(request.prompt_cache_key),
        documents=documents,
    )
    return admission, order


def _cacheable(work: Work, caller: Caller, delivery: Delivery, config: Config) -> bool:
    cache = config.cache
    if cache.policy == "off" or caller.anonymous or not delivery.write_cache:
        return False
    if delivery.stream and not cache.stream_cache:
        return False
    sampling = work.calls[0].sampling
    return (
        cache.policy == "always"
        or work.task == "embed"
        or sampling.temperature == 0
        or sampling.seed is not None
    )
