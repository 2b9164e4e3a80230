"""Deleting an account with all that it stored."""

from llm_server.config import Config
from llm_server.store.accounts import Accounts
from llm_server.store.cache import clear_cache
from llm_server.store.connection import Store


def purge(store: Store, config: Config, account: str) -> None:
    Accounts(store).delete(account)
    clear_cache(store, account)
