"""Each web process's share in keeping the figures."""

import itertools
import logging

import gevent

from llm_server.pipeline import Pipeline
from llm_server.store.connection import StoreError
from llm_server.store.folding import fold, sample
from llm_server.store.usage import forget_old_usage

log = logging.getLogger(__name__)

TICKS_BETWEEN_CLEARINGS = 600


def keep_books(pipeline: Pipeline) -> None:
    for tick in itertools.count():
        gevent.sleep(1)
        if not pipeline.presence.alive:
            continue
        try:
            if sample(pipeline.store, pipeline.presence.wait_ms):
                fold(pipeline.store)
            if tick % TICKS_BETWEEN_CLEARINGS == 0:
                forget_old_usage(pipeline.store, pipeline.config)
        except StoreError as error:
            log.warning("could not update the figures: %s", error)


def catch_up(pipeline: Pipeline) -> None:
    """Count every request that has ended, so that what is read next is exact."""
    pipeline.presence.check()
    pipeline.presence.beat()  # hands in this process's refusals
    fold(pipeline.store)
