"""How a command acts on accounts and teams, and gets into the admin log."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from llm_server.commands.settings import Load
from llm_server.commands.storage import as_served, open_store

if TYPE_CHECKING:
    from llm_server.accounts.management import Management


@contextmanager
def managing(load: Load) -> Iterator["Management"]:
    from llm_server.accounts.management import Management
    from llm_server.usage import audit

    config = as_served(load())
    with open_store(config.server) as store:
        yield Management(store, config, partial(audit.record, store, audit.COMMAND_LINE, ""))
