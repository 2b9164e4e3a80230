"""Which model answers in place of one that has no engine up."""

from collections.abc import Collection

from llm_server.accounts.keys import Account
from llm_server.config import Config, ModelTask
from llm_server.pipeline.catalog import Catalog, Model

# A failing backend counts as up: only the jobs that it is given can show that it works again.
_UP = ("ready", "failing")


def answering(
    name: str, task: ModelTask, account: Account, catalog: Catalog, config: Config, down: Collection[str]
) -> str:
    """The model `name` or, if it has no engine up, the first of its fallbacks that has one.

    `task` must be the main task of both. So a chat model's embeddings get no fallback, whose vectors could
    not be compared with its own.
    `down` are models that Redis has refused this request for, which this process may still think are up.
    """

    def is_up(model: Model) -> bool:
        has_engine_up = any(model.state_of(each.id) in _UP for each in model.engines)
        return model.name not in down and (has_engine_up or model.is_cold)

    if not config.models[name].fallbacks or is_up(wanted := catalog.known(name)):
        return name
    task_is_known = wanted.engines or wanted.config.task
    if task_is_known and wanted.tasks[0] != task:
        return name
    usable = (catalog.known(each) for each in config.fallbacks_of(name) if catalog.allows(account, each))
    return next((each.name for each in usable if each.tasks[0] == task and is_up(each)), name)
