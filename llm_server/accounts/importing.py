"""Creating accounts and keys from a roster. Nothing is stored until every row has been found good.

An import never changes an account or a key that exists, so a file can be added to and imported again.
"""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from llm_server.accounts.account import Account, indexed_email
from llm_server.accounts.keys import KeyRecord, digest, new_key_id, new_secret
from llm_server.accounts.management import Management
from llm_server.accounts.roster import RosterRow, read_roster
from llm_server.accounts.roster_entries import Entry, entry_of, is_blocked
from llm_server.errors import GatewayError, invalid
from llm_server.runtime.pacing import yield_to_loop
from llm_server.store.memory import check_memory

_NAMES_LOGGED = 20

KeyOutcome = Literal["new", "imported", "exists", "none"]


class ImportedRow(Struct):
    row: int
    account: str
    email: str
    tier: str
    team: str
    created: bool  # the account
    key: KeyOutcome
    secret: str = ""  # of a new key, once it is stored


class Import:
    """`make_keys`: a new account whose row has no key gets one. Raises a 400 that names each bad row."""

    def __init__(self, management: Management, data: bytes, *, make_keys: bool = True) -> None:
        self._management, self._make_keys = management, make_keys
        self._teams = dict.fromkeys(team.name for team in management.teams.list())
        self._planned: list[tuple[Entry, ImportedRow]] = []
        # What earlier rows hold, each with the number of the first that does.
        self._names: dict[str, tuple[int, Account]] = {}
        self._emails: dict[str, tuple[int, str]] = {}
        self._keys: dict[str, int] = {}
        roster = read_roster(data)
        self.notes = roster.notes
        self._plan(roster.rows)

    @property
    def rows(self) -> list[ImportedRow]:
        return [row for _, row in self._planned]

    def apply(self) -> Iterator[ImportedRow]:
        """Each row comes as soon as it is stored, so that a failure loses no key that was made."""
        accounts, done = self._management.accounts, []
        try:
            for entry, row in self._planned:
                check_memory(self._management.store)
                if row.created and not accounts.add(entry.account):
                    message = (
                        f"Row {row.row}: the account was created meanwhile. The rows above it are imported."
                    )
                    raise GatewayError(409, "account_exists", message)
                if row.key in ("new", "imported"):
                    secret = "" if entry.hashed else new_secret()
                    hint = secret[-4:] or entry.hint
                    key = KeyRecord(
                        new_key_id(),
                        row.account,
                        "user",
                        hint,
                        int(time.time()),
                        entry.expires,
                        name=entry.label,
                    )
                    accounts.add_key(entry.hashed or digest(secret), key)
                    row.secret = secret
                done.append(row)
                yield row
        finally:
            # One entry for all, or a large file would push everything else out of the log.
            names = [*dict.fromkeys(row.account for row in done if row.created or row.key == "imported")]
            if names:
                shown = ", ".join(names[:_NAMES_LOGGED]) + ", …" * (len(names) > _NAMES_LOGGED)
                self._management.log("import_accounts", "", f"{summary(done)}: {shown}")

    def _plan(self, rows: list[RosterRow]) -> None:
        problems, blocked, now = [], [], time.time()
        for row in rows:
            try:
                if row.problem:
                    raise invalid(row.problem)
                if is_blocked(row.cells):
                    blocked.append(str(row.number))
                    continue
                entry = entry_of(row.cells, self._management.config, self._teams, now)
                self._planned.append((entry, self._outcome(row.number, entry)))
            except GatewayError as error:
                problems.append(f"Row {row.number}: {error.message}")
            yield_to_loop()
        if problems:
            verdict = f"Nothing was imported. Bad rows: {len(problems)} of {len(rows)}."
            raise GatewayError(400, "invalid_csv", "\n".join([verdict, *problems]), redacted=verdict)
        if blocked:
            self.notes.append(f"These rows are blocked, and were left out: {', '.join(blocked)}.")

    def _outcome(self, number: int, entry: Entry) -> ImportedRow:
        name, stored = entry.account.name, self._management.accounts.account(entry.account.name)
        first, account = self._names.setdefault(name, (number, stored or entry.account))
        if first != number and not entry.hashed:
            raise invalid(f"{name!r} is also in row {first}.")
        for field in entry.given:
            if _comparable(account, field) != _comparable(entry.account, field):
                where = "exists already" if stored else f"is in row {first}"
                raise invalid(f"The account {name!r} {where}, and differs in its {field}.")
        if address := entry.account.email:
            email_row, holder = self._emails.setdefault(indexed_email(address), (number, name))
            if holder != name:
                raise invalid(f"The address {address!r} is also in row {email_row}.")
            self._management.check_email_is_free(address, name)
        created = first == number and not stored
        key = (
            self._key_outcome(number, entry)
            if entry.hashed
            else "new"
            if created and self._make_keys
            else "none"
        )
        return ImportedRow(number, name, account.email, account.tier, account.team, created, key)

    def _key_outcome(self, number: int, entry: Entry) -> KeyOutcome:
        if (first := self._keys.setdefault(entry.hashed, number)) != number:
            raise invalid(f"The key is also in row {first}.")
        stored = self._management.accounts.key_by_digest(entry.hashed)
        if stored and stored.account != entry.account.name:
            raise invalid(f"The key belongs to the account {stored.account!r}.")
        return "exists" if stored else "imported"


def summary(rows: list[ImportedRow]) -> str:
    keys = Counter(row.key for row in rows)
    counts = {
        "new accounts": sum(row.created for row in rows),
        "new keys": keys["new"],
        "imported keys": keys["imported"],
        "rows that change nothing": sum(not row.created and row.key != "imported" for row in rows),
    }
    return ", ".join(f"{what} {count}" for what, count in counts.items() if count) or "no rows"


def _comparable(account: Account, field: str) -> object:
    if field == "models":
        return set(account.models)
    return indexed_email(account.email) if field == "email" else getattr(account, field)
