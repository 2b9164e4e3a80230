"""An account's own record: its tier, team, state and address. Its keys are in keys.py."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct, structs

from llm_server.config import ANONYMOUS
from llm_server.errors import GatewayError, invalid, not_found
from llm_server.runtime.pacing import yield_to_loop
from llm_server.store.connection import Store
from llm_server.store.scripts import Blob, Script

AccountState = Literal["active", "pending", "suspended"]  # pending: it waits for an operator's approval
MAX_NAME_CHARS = 100
PAGE = 1000  # records in one command, so that other clients of Redis get their turn


class Account(Struct, frozen=True):
    name: str
    tier: str = "default"
    models: tuple[str, ...] = ()  # empty: all of them
    version: int = 1
    team: str = ""
    state: AccountState = "active"
    email: str = ""
    frontend: str = ""  # the account whose frontend key first spoke for this one
    person: str = ""  # if that key made this account: the address or id by which it names it


class _Saved(Struct):
    saved: bool
    too_many: bool = False


_SAVE = Script("accounts/lua/save_account.lua", _Saved)
decode_account = msgspec.json.Decoder(Account).decode


def check_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable() and name == name.strip()):
        message = f"A name has 1 to {MAX_NAME_CHARS} printable characters, and no space at either end."
        hidden = next((char for char in name[:MAX_NAME_CHARS] if not char.isprintable()), "")
        raise invalid(message + (hidden and f" This one has the invisible U+{ord(hidden):04X}."), "name")
    if name.startswith(ANONYMOUS):
        raise invalid(f"The name {ANONYMOUS} is kept for callers without a key.", "name")


def indexed_email(address: str) -> str:
    """Only ASCII letters lose their case: Unicode's rules would turn some other addresses into these."""
    return address.encode().lower().decode()


class AccountRecords:
    """Tiers, teams and models are not validated here: the caller checks them first."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._redis = store.redis
        self._names = store.names

    def account(self, name: str) -> Account | None:
        stored = self._redis.get(self._names.account + name)
        return decode_account(stored) if stored else None

    def accounts(self, names: Sequence[str]) -> Iterator[Account]:
        """Those that exist, in the order of `names`."""
        for start in range(0, len(names), PAGE):
            page = self._redis.mget([self._names.account + name for name in names[start : start + PAGE]])
            yield from (decode_account(stored) for stored in page if stored)
            yield_to_loop()

    def people_of(self, frontend: str) -> list[str]:
        """The accounts that a frontend has made."""
        return sorted(name.decode() for name in self._redis.hvals(self._names.people + frontend))

    def by_email(self, address: str) -> Account | None:
        """If several accounts have the address, the one that had it first."""
        name = self._redis.hget(self._names.account_emails, indexed_email(address))
        return self.account(name.decode()) if name else None

    def add(self, account: Account, *, max_people: int | None = None) -> bool:
        """Store a new account, with no key. Returns False, and changes nothing, if its name is taken.

        `max_people` is for a frontend's person, who gets no second account: how many that frontend may make.
        """
        check_name(account.name)
        return self._save(account.name, None, account, max_people)

    def update(
        self,
        name: str,
        *,
        tier: str | None = None,
        models: Sequence[str] | None = None,
        team: str | None = None,
        state: AccountState | None = None,
        email: str | None = None,
    ) -> Account:
        """Change the fields that are given, and no other. An empty `team` or `email` removes it."""
        given = {"tier": tier or None, "team": team, "state": state, "email": email}
        changes: dict[str, object] = {field: value for field, value in given.items() if value is not None}
        if models is not None:
            changes["models"] = tuple(models)
        return self._change(name, lambda account: structs.replace(account, **changes))

    def note_frontend(self, name: str, frontend: str) -> Account:
        """Let that frontend's key count as the account's own, in keeping its batches alive."""
        return self._change(
            name, lambda account: structs.replace(account, frontend=account.frontend or frontend)
        )

    def release_people(self, frontend: str) -> None:
        """For a deleted frontend, so that a later one of its name reaches none of its people."""
        for name in self.people_of(frontend):
            with suppress(GatewayError):  # deleted meanwhile
                self._change(name, lambda account: structs.replace(account, frontend="", person=""))

    def _change(self, name: str, change: Callable[[Account], Account]) -> Account:
        while True:
            stored = self._redis.get(self._names.account + name)
            if stored is None:
                raise not_found(f"The account {name!r}", "name")
            if self._save(name, stored, account := change(decode_account(stored))):
                return account

    def _remove(self, name: str) -> None:
        while (stored := self._redis.get(self._names.account + name)) and not self._save(name, stored, None):
            pass

    def _save(self, name: str, old: bytes | None, new: Account | None, max_people: int | None = None) -> bool:
        """Replace the stored record and keep the indexes in step, unless it is no longer `old`."""
        result = self._store.call(
            _SAVE,
            name=name,
            old=Blob(old) if old else None,
            new=Blob(msgspec.json.encode(new)) if new else None,
            old_email=indexed_email(decode_account(old).email) if old else "",
            new_email=indexed_email(new.email) if new else "",
            max_people=max_people,
        )
        if result.too_many:
            message = (
                f"This frontend has made {max_people} accounts (auth.max_frontend_accounts),"
                " and can make none for a new person. Ask the operator."
            )
            raise GatewayError(403, "too_many_accounts", message)
        return result.saved
