"""Deleting an account with all that it stored."""

from llm_server.accounts.identities import Identities
from llm_server.accounts.keys import Accounts
from llm_server.cache.documents import delete_document_caches
from llm_server.cache.replies import clear_cache
from llm_server.cache.snapshots import clear_snapshots
from llm_server.config import Config
from llm_server.records.base import purge_records
from llm_server.store.connection import Store
from llm_server.usage.daily import purge_usage


def purge(store: Store, config: Config, account: str) -> None:
    with Accounts(store).deleting(account):
        Accounts(store).release_people(account)
        Identities(store).delete_all(account)
        clear_cache(store, account)
        delete_document_caches(store, account)
        clear_snapshots(store, account)
        purge_records(store, config, account)
        purge_usage(store, account)
