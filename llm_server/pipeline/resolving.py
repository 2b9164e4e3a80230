"""The first step: a request's size is checked, and the names in it become a model and a document cache."""

from collections.abc import Collection

from msgspec import Struct, structs

from llm_server.accounts.keys import Account
from llm_server.cache.shares import ReadableCaches
from llm_server.config import Config, LimitsConfig
from llm_server.errors import invalid, unsupported
from llm_server.generation import MODEL_TASKS, Request
from llm_server.pipeline.catalog import Catalog, Model
from llm_server.pipeline.documents import Opening, opening_of, with_documents
from llm_server.pipeline.fallbacks import answering
from llm_server.pipeline.preferences import apply_preferences
from llm_server.store.connection import Store


class Resolved(Struct, frozen=True):
    request: Request  # as it will run: a document cache has become its first message
    model: Model
    opening: Opening | None = None  # if it uses a document cache
    is_fallback: bool = False

    @property
    def shown_as(self) -> str:
        """The model's name for the reply."""
        name, config = self.model.name, self.model.config
        if self.is_fallback:
            return config.shown_as(name)
        return name if config.expose_name else self.request.model or config.shown_as(name)

    @property
    def may_trim(self) -> bool:
        return bool(self.request.messages) and self.model.config.overflow == "trim"


def resolve(
    request: Request,
    account: Account,
    catalog: Catalog,
    store: Store,
    config: Config,
    down: Collection[str] = (),
) -> Resolved:
    """`down` are models that are known to have no engine up."""
    task = MODEL_TASKS[request.task]

    def model_for(asked: str) -> tuple[Model, bool]:
        wanted = catalog.resolve(asked, account, task)
        chosen = wanted
        if not _names_token_ids(request):
            chosen = answering(wanted, task, account, catalog, config, down)
        model = catalog.model(chosen)
        if task not in model.tasks:
            raise catalog.wrong_task(model, account, task)
        return model, chosen != wanted

    _check_size(request, config.limits)
    name, suffix = catalog.split(request.model)
    wanted, param = (suffix, "model") if suffix else (request.document_cache, "document_cache")
    if not wanted:
        model, is_fallback = model_for(name)
        return Resolved(apply_preferences(request, model), model, None, is_fallback)
    if request.document_cache not in ("", wanted):
        raise unsupported("document_cache", "'model' names another document cache")
    if not request.messages:
        raise unsupported(param, "only a conversation can use a document cache")
    owner, cache = ReadableCaches(store, account.name, account.team).get(wanted, param)
    model, is_fallback = model_for(name or cache.summary.model)
    request = apply_preferences(structs.replace(request, document_cache=wanted), model)
    request = with_documents(request, cache, model)
    return Resolved(request, model, opening_of(cache, model, config.cache, owner), is_fallback)


def _names_token_ids(request: Request) -> bool:
    """Such a request gets no fallback, since the ids would mean other words to another model."""
    return bool(request.prompts) and tuple in map(type, request.prompts)


def check_messages(count: int, limits: LimitsConfig, param: str = "messages") -> None:
    _check_limit(param, count, "max_messages", limits.max_messages)


def _check_size(request: Request, limits: LimitsConfig) -> None:
    check_messages(len(request.messages), limits)
    _check_limit("n", request.n, "max_n", limits.max_n)
    inputs = "input" if request.task == "embed" else "prompt"
    _check_limit(inputs, len(request.prompts), "max_inputs", limits.max_inputs)


def _check_limit(param: str, size: int, limit: str, most: int) -> None:
    if size > most:
        raise invalid(f"'{param}' comes to {size}, and the limit ({limit}) is {most}.", param)
