"""The one way through, for every dialect: resolve, prepare, admit, and return the reply."""

from collections.abc import Collection
from contextlib import suppress

import gevent
from gevent.pool import Group

from llm_server.accounts.callers import Caller, Callers
from llm_server.config import Config
from llm_server.errors import EngineError, GatewayError
from llm_server.generation import Call, Request, Work
from llm_server.pipeline.admission import Delivery, admission_for
from llm_server.pipeline.catalog import Catalog, Model, NeverLoaded
from llm_server.pipeline.cold import empty_job
from llm_server.pipeline.documents import infos_for
from llm_server.pipeline.reply import Attempt, Reply, Retry
from llm_server.pipeline.resolving import Resolved, resolve
from llm_server.prompt.counting import Tokenizer
from llm_server.prompt.prepare import Prepared, prepare
from llm_server.scheduler.admission import Admission, admit, raise_if_refused
from llm_server.scheduler.failures import MODEL_LOADED, NO_BACKEND
from llm_server.scheduler.heartbeat import Heartbeat
from llm_server.scheduler.payload import JobPayload
from llm_server.store.connection import StoreError, connect, unavailable


class Pipeline:
    def __init__(self, config: Config) -> None:
        self.store = connect(config.server)
        self.heartbeat = Heartbeat(self.store, config, self._configure)
        self.tokenizer = Tokenizer()
        self.background = Group()  # work that outlives its request; it ends with the process
        self._tokenizer_wanted = config.server.tiktoken

    def submit(self, request: Request, caller: Caller, delivery: Delivery) -> Reply:
        """Whatever can refuse a request raises here, before any of the reply exists."""
        down: list[str] = []
        while True:
            resolved = None
            try:
                resolved = self._resolve(request, caller, down)
                return self._submit(resolved, caller, delivery)
            except NeverLoaded as cold:
                return self._submit_after_load(cold.model, request, caller, delivery, down)
            except GatewayError as error:
                is_down = error.code == NO_BACKEND.code or (isinstance(error, EngineError) and error.down)
                if not (is_down and resolved) or resolved.model.name in down:
                    raise
                if not (resolved.is_fallback or resolved.model.config.fallbacks):
                    raise
                down.append(resolved.model.name)

    def _submit(self, resolved: Resolved, caller: Caller, delivery: Delivery) -> Reply:
        prepared = self._prepare(resolved, caller)
        attempt = self._admit(resolved, prepared, caller, delivery)

        def admit_again(overflow_retries: int, refused: Collection[str]) -> Attempt:
            """For an engine that finds the prompt too long, or a field unknown, only when it gets them."""
            again = self._prepare(resolved, caller, overflow_retries)
            return self._admit(resolved, again, caller, delivery, refused)

        retry = Retry(admit_again, resolved.may_trim) if resolved.request.task == "generate" else None
        reply = Reply(resolved.model, resolved.shown_as, self.heartbeat, attempt, retry)
        reply.is_fallback = resolved.is_fallback
        return reply

    def _submit_after_load(
        self, model: Model, request: Request, caller: Caller, delivery: Delivery, down: Collection[str]
    ) -> Reply:
        """The reply first waits for a model that has never run, so a refusal comes only when it is read."""

        def admit_when_loaded(overflow_retries: int, refused: Collection[str]) -> Attempt:
            self._learn_of_load(model.name)
            try:
                resolved = self._resolve(request, caller, down)
            except NeverLoaded:
                raise NO_BACKEND.error() from None
            prepared = self._prepare(resolved, caller, overflow_retries)
            return self._admit(resolved, prepared, caller, delivery, refused)

        guess = None
        if delivery.keeps_prompt:
            call = Call(request.messages)
            guess = Prepared(Work((call,)), 0, self.tokenizer.estimate_call(call), 0, counted=True)
        attempt = self._enqueue(
            *empty_job(model, request, caller, delivery, self.config), delivery, caller, guess
        )
        is_fallback = self.catalog.is_stand_in(model.name, request.model)
        stand_in = Resolved(request, model, None, is_fallback)
        reply = Reply(
            model, stand_in.shown_as, self.heartbeat, attempt, Retry(admit_when_loaded, stand_in.may_trim)
        )
        reply.is_fallback = is_fallback
        return reply

    def resolve(self, request: Request, caller: Caller) -> Resolved:
        """Find the request's model and its document cache. One that has never run is loaded first."""
        try:
            resolved = self._resolve(request, caller)
            self._learn_of_unload(resolved.model)
            return resolved
        except NeverLoaded as cold:
            self.loaded_model(cold.model.name, caller)
        try:
            return self._resolve(request, caller)
        except NeverLoaded:
            raise NO_BACKEND.error() from None

    def loaded_model(self, name: str, caller: Caller) -> Model:
        """A model whose engine can be asked now. A cold one is loaded first, in the caller's turn."""
        self._learn_of_unload(model := self.catalog.known(name))
        if model.is_cold:
            delivery = Delivery()
            attempt = self._enqueue(
                *empty_job(model, Request(name), caller, delivery, self.config), delivery, caller
            )
            try:
                with Reply(model, name, self.heartbeat, attempt, None) as reply:
                    reply.wait(None)
            except GatewayError as error:
                if error.code != MODEL_LOADED.code:
                    raise
            self._learn_of_load(name)
        with suppress(NeverLoaded):
            return self.catalog.model(name)
        raise NO_BACKEND.error()

    def _learn_of_unload(self, model: Model) -> None:
        """For routes that ask the engine themselves. A job needs none of this, since Redis places it."""
        if model.on_device and model.route.backends:
            self.heartbeat.notice_unloading(model.route.backends)

    def _learn_of_load(self, name: str) -> None:
        self.heartbeat.beat(unless=lambda: not self.catalog.known(name).is_cold)

    def _resolve(self, request: Request, caller: Caller, down: Collection[str] = ()) -> Resolved:
        return resolve(request, caller.account, self.catalog, self.store, self.config, down)

    def _prepare(self, resolved: Resolved, caller: Caller, overflow_retries: int = 0) -> Prepared:
        """Write the prompt, and trim it to the model's context."""
        request, model = resolved.request, resolved.model
        prepared = prepare(
            request,
            model.config,
            self.config.cache,
            infos_for(request, model),
            max_output=caller.tier.max_output_tokens,
            count=model.counter,
            tokenizer=self.tokenizer,
            overflow_retries=overflow_retries,
        )
        # tiktoken takes a download and much memory, so it loads only once prompts come near being cut.
        is_long = prepared.prompt_tokens * 2 > model.engines[0].info.context
        if self._tokenizer_wanted and is_long and not request.audio:
            self._tokenizer_wanted = False
            gevent.get_hub().threadpool.spawn(self.tokenizer.load)
        return prepared

    def _admit(
        self,
        resolved: Resolved,
        prepared: Prepared,
        caller: Caller,
        delivery: Delivery,
        refused: Collection[str] = (),
    ) -> Attempt:
        """Have Redis answer from the cache, join an identical request, or queue a job."""
        admission, payload = admission_for(resolved, prepared, caller, delivery, self.config, refused)
        return self._enqueue(admission, payload, delivery, caller, prepared)

    def _enqueue(
        self,
        admission: Admission,
        payload: JobPayload,
        delivery: Delivery,
        caller: Caller,
        prepared: Prepared | None = None,
    ) -> Attempt:
        self.heartbeat.check()
        # The ticket comes first, since events can arrive before the answer to admit does.
        ticket = self.heartbeat.inbox.open(delivery.request_id)
        try:
            admitted = admit(self.store, admission, payload, ticket.web, stream=delivery.stream)
            caller.token_debt = admitted.token_debt
            if admitted.refused == "backend":
                raise self.catalog.why_down(admission.job.model)
            raise_if_refused(admitted, admission)
        except BaseException as error:
            self.heartbeat.inbox.discard(ticket)
            if not isinstance(error, GatewayError):
                self.heartbeat.leave(ticket)  # it may have been admitted all the same
            if isinstance(error, StoreError):
                raise unavailable(error) from error
            raise
        ticket.job, ticket.ahead, ticket.wait_ms = admitted.job, admitted.ahead, admitted.wait_ms
        ticket.waiting = admitted.wait_ms > 0 and ticket.messages.empty()
        kept = prepared if delivery.keeps_prompt else None
        return Attempt(ticket, admitted, prepared.trimmed if prepared else 0, kept, admission.ignored_fields)

    def reload(self, config: Config) -> None:
        """Take new settings. Requests under way are untouched, and the place of Redis stays as it was."""
        self.heartbeat.configure(config)

    def close(self) -> None:
        self.background.kill(timeout=2)
        self.heartbeat.close()
        self.store.close()

    def _configure(self, heartbeat: Heartbeat, config: Config) -> None:
        self.config = config
        self.catalog = Catalog(config, heartbeat)
        self.callers = Callers(self.store, config)
