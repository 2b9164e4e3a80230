"""Keeping the usage stats up to date. Every web process takes part."""

import itertools
import logging

import gevent

from llm_server.pipeline.core import Pipeline
from llm_server.store.connection import StoreError
from llm_server.usage.aggregation import aggregate, sample_queue
from llm_server.usage.daily import forget_old_usage

log = logging.getLogger(__name__)

TICKS_BETWEEN_CLEANUPS = 600


def aggregate_forever(pipeline: Pipeline) -> None:
    for tick in itertools.count():
        gevent.sleep(1)
        if not pipeline.heartbeat.alive:
            continue
        try:
            if sample_queue(pipeline.store, pipeline.heartbeat.wait_ms):
                aggregate(pipeline.store)
            if tick % TICKS_BETWEEN_CLEANUPS == 0:
                forget_old_usage(pipeline.store, pipeline.config)
        except StoreError as error:
            log.warning("could not update the usage stats: %s", error)


def catch_up(pipeline: Pipeline) -> None:
    """Count every request that has ended, so that what is read next is exact."""
    pipeline.heartbeat.check()
    pipeline.heartbeat.beat()  # writes this process's refused requests to the ledger
    aggregate(pipeline.store)
