"""The metrics in Prometheus's format. No label is per user, so their number stays bounded."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from llm_server.cache.replies import cache_size
from llm_server.config import Config
from llm_server.scheduler.activity import backend_views
from llm_server.scheduler.status import public_status
from llm_server.store.connection import Store
from llm_server.usage.stats import labelled, totals_by_model
from llm_server.usage.tally import BOUNDS, SAVING_KINDS, Counters

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKETS = (5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 60_000, 120_000, 300_000)
_SUMS = (
    ("prompt_tokens", "prompt_tokens", "Prompt tokens in the usage of whole replies."),
    ("completion_tokens", "completion_tokens", "Completion tokens in the usage of whole replies."),
    ("cached_tokens", "cached_tokens", "Cached prompt tokens in the usage of whole replies."),
    ("unfinished_tokens", "unfinished_tokens", "Tokens charged for replies that were cut short."),
    ("engine_seconds", "engine_ms", "Time for which requests held slots."),
    ("paused_requests", "paused_requests", "Requests that gave up or lost a slot, and went on later."),
    ("pauses", "pauses", "How often they did."),
    ("paused_seconds", "paused_ms", "Time for which they were paused."),
    ("resume_seconds", "resume_ms", "Engine time that pausing cost; a part of engine_seconds_total."),
)
_SAVINGS = (
    ("cache_saved_requests", "saved_requests", "Requests that each kind of cache helped."),
    ("cache_saved_tokens", "saved_tokens", "Tokens that no engine had to read or write again."),
    ("cache_saved_seconds", "saved_ms", "Engine time saved; an estimate for prompt caches."),
)
_TIMINGS = (
    ("queue_wait_seconds", "wait", "Time from admission to a slot."),
    ("first_token_seconds", "first_token", "Time from admission to the first token."),
    ("request_seconds", "duration", "Time from admission to the end of a whole reply."),
)


def exposition(store: Store, config: Config) -> bytes:
    return generate_latest(_GatewayCollector(store, config))


class _GatewayCollector(Collector):
    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config

    def collect(self) -> Iterator[Metric]:
        # A model that has had no request yet shows zeros, so that rate() sees its first one.
        totals = {name: Counters(int, {"status:200": 0}) for name in self._config.models}
        totals |= totals_by_model(self._store)
        yield from _counters(totals)
        totals.pop("", None)
        yield from _model_metrics(totals)
        yield from _gauges(self._store, self._config)


def _counters(totals: dict[str, Counters]) -> Iterator[Metric]:
    for name, family, label, about in (
        ("requests", "status", "status", "Requests that have ended; 499 means that the client left."),
        ("cache_results", "cache", "result", "Admitted requests that have ended, by x-cache."),
    ):
        metric = CounterMetricFamily(f"llm_server_{name}", about, labels=["model", label])
        for model, counters in totals.items():
            for value, count in sorted(labelled(counters, family).items()):
                metric.add_metric([model, value], count)
        yield metric


def _model_metrics(totals: dict[str, Counters]) -> Iterator[Metric]:
    for name, counter, about in _SUMS:
        metric = CounterMetricFamily(f"llm_server_{name}", about, labels=["model"])
        for model, counters in totals.items():
            metric.add_metric([model], counters[counter] / _unit(counter))
        yield metric
    for name, counter, about in _SAVINGS:
        metric = CounterMetricFamily(f"llm_server_{name}", about, labels=["model", "cache"])
        for model, counters in totals.items():
            for kind in SAVING_KINDS:
                metric.add_metric([model, kind], counters[f"{counter}:{kind}"] / _unit(counter))
        yield metric
    for name, timing, about in _TIMINGS:
        histogram = HistogramMetricFamily(f"llm_server_{name}", about, labels=["model"])
        for model, counters in totals.items():
            within = list(accumulate(counters[f"{timing}:{bound}"] for bound in (*BOUNDS, "inf")))
            buckets = [(str(bound / 1000), within[BOUNDS.index(bound)]) for bound in _BUCKETS]
            histogram.add_metric([model], [*buckets, ("+Inf", within[-1])], counters[f"{timing}_ms"] / 1000)
        yield histogram


def _gauges(store: Store, config: Config) -> Iterator[Metric]:
    status, backends = public_status(store, config), backend_views(store, config)
    entries, size = cache_size(store)
    for name, value, about in (
        ("ready", status.ready, "1 if a worker and a backend are up."),
        ("workers", status.workers, "Workers that are alive."),
        ("queue_waiting", status.queue.waiting, "Jobs that wait for a slot."),
        ("queue_paused", status.queue.paused, "Those of them that are paused."),
        ("queue_running", status.queue.running, "Jobs that hold a slot."),
        ("response_cache_entries", entries, "Replies in the response cache."),
        ("response_cache_bytes", size, "Size of the response cache."),
    ):
        yield GaugeMetricFamily(f"llm_server_{name}", about, value)
    waits = GaugeMetricFamily("llm_server_estimated_wait_seconds", "A newcomer's wait.", labels=["model"])
    for name, model in zip(config.models, status.models, strict=True):
        waits.add_metric([name], model.estimated_wait_sec)
    yield waits
    for name, values, about in (
        ("up", [each.state == "up" for each in backends], "1 if the backend is up and working."),
        ("failing", [each.state == "failing" for each in backends], "1 if it is up but fails its jobs."),
        ("drained", [each.drained for each in backends], "1 if the operator has drained it."),
        ("slots", [each.slots for each in backends], "Its slots."),
        ("busy_slots", [each.busy for each in backends], "Its slots that hold a job."),
    ):
        gauge = GaugeMetricFamily(f"llm_server_backend_{name}", about, labels=["backend", "url"])
        for backend, amount in zip(backends, values, strict=True):
            gauge.add_metric([backend.id, backend.url], amount)
        yield gauge


def _unit(counter: str) -> int:
    return 1000 if counter.endswith("_ms") else 1
