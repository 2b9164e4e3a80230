"""The one way through: model, prompt, response cache, limits, fair queue, and back as events."""

import gevent
from gevent.pool import Group
from msgspec import structs

from llm_server.catalog import Catalog, Model
from llm_server.config import Config
from llm_server.documents import Opening, infos_for, opening_of, with_documents
from llm_server.errors import GatewayError, unsupported
from llm_server.generation import Request
from llm_server.prompt.counting import Tokenizer
from llm_server.prompt.prepare import Prepared, prepare
from llm_server.reply import Entered, Reply
from llm_server.store.admission import Admission, admit
from llm_server.store.callers import Caller, Callers, WrongPresumptionError
from llm_server.store.connection import StoreError, connect, unavailable
from llm_server.store.documents import DocumentCaches
from llm_server.store.orders import Order
from llm_server.store.presence import Presence
from llm_server.store.routes import routes_of
from llm_server.terms import Delivery, check_size, terms_of


class Pipeline:
    def __init__(self, config: Config) -> None:
        self.store = connect(config.server)
        self.presence = Presence(self.store, routes_of(config))
        self.tokenizer = Tokenizer()
        self.background = Group()  # work that outlives its request; it ends with the process
        self._tokenizer_wanted = config.server.tiktoken
        self._configure(config)

    def submit(self, request: Request, caller: Caller, delivery: Delivery) -> Reply:
        """Whatever can refuse a request raises here, before any of the reply exists."""
        asked = request.model
        request, model, opening = self._resolve(request, caller)

        def enter(squeeze: int) -> Entered:
            prepared = self.prepare(request, model, caller, squeeze)
            admission, order = terms_of(request, prepared, model, caller, delivery, self.config, opening)
            return self._enter(admission, order, caller, delivery.stream, prepared.trimmed)

        shown = model.name if model.config.expose_name else asked or model.config.shown_as(model.name)
        return Reply(
            model.name,
            shown,
            self.presence,
            enter,
            bool(request.messages) and model.config.overflow == "trim",
        )

    def resolve(self, request: Request, caller: Caller) -> tuple[Request, Model]:
        """The request as it will run, and its model."""
        return self._resolve(request, caller)[:2]

    def prepare(self, request: Request, model: Model, caller: Caller, squeeze: int = 0) -> Prepared:
        prepared = prepare(
            request,
            model.config,
            self.config.cache,
            infos_for(request, model),
            max_output=caller.tier.max_output_tokens,
            count=model.counter,
            tokenizer=self.tokenizer,
            squeeze=squeeze,
        )
        # tiktoken takes a download and much memory, so it loads only once prompts come near being cut.
        if self._tokenizer_wanted and prepared.prompt_tokens * 2 > model.engines[0].info.context:
            self._tokenizer_wanted = False
            gevent.get_hub().threadpool.spawn(self.tokenizer.load)
        return prepared

    def reload(self, config: Config) -> None:
        """Take new settings. Requests under way are untouched, and the place of Redis stays as it was."""
        self.presence.routes = routes_of(config)
        self.presence.beat()
        self._configure(config)

    def close(self) -> None:
        self.background.kill(timeout=2)
        self.presence.close()
        self.store.close()

    def _configure(self, config: Config) -> None:
        self.config = config
        self.catalog = Catalog(config, self.presence)
        self.callers = Callers(self.store, config)

    def _resolve(self, request: Request, caller: Caller) -> tuple[Request, Model, Opening | None]:
        check_size(request, self.config.limits)
        name, suffix = self.catalog.split(request.model)
        wanted, param = (suffix, "model") if suffix else (request.document_cache, "document_cache")
        if not wanted:
            return request, self.catalog.model(self.catalog.resolve(name, caller.account)), None
        if request.document_cache not in ("", wanted):
            raise unsupported("document_cache", "'model' names another document cache")
        if not request.messages:
            raise unsupported(param, "only a conversation can use a document cache")
        cache = DocumentCaches(self.store, caller.account.name).get(wanted, param)
        model = self.catalog.model(self.catalog.resolve(name or cache.summary.model, caller.account))
        request = with_documents(structs.replace(request, document_cache=wanted), cache)
        return request, model, opening_of(cache, model, self.config.cache)

    def _enter(
        self, admission: Admission, order: Order, caller: Caller, stream: bool, trimmed: int
    ) -> Entered:
        self.presence.check()
        # The ticket comes first, since events can arrive before the answer to admit does.
        ticket = self.presence.inbox.open(admission.request)
        try:
            admitted = admit(self.store, admission, order, ticket.web, caller, stream=stream)
        except BaseException as error:
            self.presence.inbox.discard(ticket)
            if not isinstance(error, GatewayError | WrongPresumptionError):
                self.presence.leave(ticket)  # it may have been admitted all the same
            if isinstance(error, StoreError):
                raise unavailable(error) from error
            raise
        ticket.job, ticket.ahead, ticket.wait_ms = admitted.job, admitted.ahead, admitted.wait_ms
        ticket.waiting = admitted.wait_ms > 0 and ticket.messages.empty()
        return Entered(ticket, admitted, trimmed, "" if order.documents else admission.entry)
