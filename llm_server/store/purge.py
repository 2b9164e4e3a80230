"""Deleting an account with all that it stored."""

from llm_server.config import Config
from llm_server.store.accounts import Accounts
from llm_server.store.cache import clear_cache
from llm_server.store.connection import Store
from llm_server.store.documents import delete_document_caches
from llm_server.store.records import purge_records
from llm_server.store.states import clear_states
from llm_server.store.usage import purge_usage


def purge(store: Store, config: Config, account: str) -> None:
    with Accounts(store).deleting(account):
        clear_cache(store, account)
        delete_document_caches(store, account)
        clear_states(store, account)
        purge_records(store, config, account)
        purge_usage(store, account)
