"""A key that this process has seen before is checked in the step that admits its request, not in its own.

If the request is refused before that step, the key is checked after all, and its own refusal comes first.
"""

import functools
from collections.abc import Callable

from flask import Response

from llm_server.api.exchange import SMALL_BODY, current
from llm_server.errors import GatewayError
from llm_server.store.callers import WrongPresumptionError


def presuming(route: Callable[[], Response]) -> Callable[[], Response]:
    """For a route that submits one request, and changes nothing before that. It may be run twice."""

    @functools.wraps(route)
    def run() -> Response:
        exchange = current()
        if exchange.caller or not 0 < exchange.length <= SMALL_BODY:
            return route()
        presumed = exchange.caller = exchange.pipeline.callers.presume(exchange.secret)
        try:
            return route()
        except WrongPresumptionError:
            exchange.caller = None
        except GatewayError:
            if not (presumed and presumed.presumption):
                raise
            exchange.caller = None
            if exchange.authenticate().account == presumed.account:
                raise
        return route()

    return run
