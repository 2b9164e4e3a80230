"""Accounts and their keys. A key's secret is shown once; only its SHA-256 is stored."""

import builtins
import hashlib
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import msgspec
from msgspec import Struct

from llm_server.accounts.account import Account, AccountRecords
from llm_server.errors import invalid, not_found
from llm_server.scheduler.cancellation import cancel_account
from llm_server.store.memory import check_memory
from llm_server.store.scripts import Blob, Script

__all__ = ["Account", "Accounts", "KeyRecord", "KeyRole", "digest"]

KeyRole = Literal["user", "admin", "read-only"]
PAGE = 200  # accounts in one script, so that other clients of Redis get their turn
MAX_KEY_NAME_CHARS = 100


class KeyRecord(Struct, frozen=True):
    id: str
    account: str
    role: KeyRole
    hint: str  # the secret's last characters, by which its owner can recognise it
    created: int  # Unix time
    expires: int  # Unix time; 0 is never
    version: int = 1
    name: str = ""  # its owner's label for it
    frontend: bool = False  # it is trusted to name the people for whom it speaks
    self_made: bool = False  # by its owner, on /account

    def expired(self, now: float) -> bool:
        return 0 < self.expires <= now


class _Names(Struct):
    accounts: tuple[str, ...] = ()


class _Changed(Struct):
    key: Blob | None = None


_CHANGE_KEY = Script("accounts/lua/change_key.lua", _Changed)
_WITHOUT_KEYS = Script("accounts/lua/without_keys.lua", _Names)


def new_secret() -> str:
    return f"sk-{secrets.token_hex(24)}"


def new_key_id() -> str:
    return f"key_{secrets.token_hex(6)}"


def digest(secret: str) -> str:
    # A secret has 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


class Accounts(AccountRecords):
    def create(
        self,
        name: str,
        *,
        tier: str | None = None,
        models: Sequence[str] | None = None,
        team: str | None = None,
        role: KeyRole = "user",
        expires: int = 0,
        key_name: str = "",
        frontend: bool = False,
        self_made: bool = False,
    ) -> tuple[str, KeyRecord]:
        """Make a key, and its account if that is new. Returns the secret and what is stored of it."""
        check_key_name(key_name)
        if frontend and role != "user":
            raise invalid("A frontend's key cannot also be an admin key.", "frontend")
        check_memory(self._store)  # else a full Redis would take the account and refuse its key
        if not self.add(Account(name, tier or "default", tuple(models or ()), team=team or "")):
            self.update(name, tier=tier, models=models, team=team)
        secret = new_secret()
        key = KeyRecord(
            new_key_id(),
            name,
            role,
            secret[-4:],
            int(time.time()),
            expires,
            name=key_name,
            frontend=frontend,
            self_made=self_made,
        )
        self.add_key(digest(secret), key)
        return secret, key

    def add_key(self, hashed: str, key: KeyRecord) -> None:
        """`hashed` is the SHA-256 of a secret that no other key has."""
        with self._redis.pipeline() as pipe:
            pipe.set(self._names.key + hashed, msgspec.json.encode(key))
            pipe.hset(self._names.key_ids, key.id, hashed)
            pipe.sadd(self._names.account_keys + key.account, key.id)
            pipe.execute()

    def key_by_digest(self, hashed: str) -> KeyRecord | None:
        return next(iter(self._keys([hashed.encode()])), None)

    def key(self, key_id: str) -> KeyRecord | None:
        return next(iter(self.keys([key_id])), None)

    def keys(self, ids: Sequence[str | bytes]) -> builtins.list[KeyRecord]:
        """The keys with these ids, leaving out any that were deleted."""
        return self._keys(self._redis.hmget(self._names.key_ids, ids)) if ids else []

    def without_keys(self, names: Sequence[str]) -> set[str]:
        """Those of the accounts that are not active, or for which no valid key is left to speak."""
        pages = (names[start : start + PAGE] for start in range(0, len(names), PAGE))
        return {name for page in pages for name in self._store.call(_WITHOUT_KEYS, accounts=page).accounts}

    def keys_of(self, name: str) -> builtins.list[KeyRecord]:
        """Oldest first, with those that have expired."""
        keys = self.keys(sorted(self._redis.smembers(self._names.account_keys + name)))
        return sorted(keys, key=lambda key: key.created)

    def change_key(self, key_id: str, *, expires: int | None = None, name: str | None = None) -> KeyRecord:
        """Change the fields that are given. The secret stays, so a key that has expired can work again."""
        check_key_name(name or "")
        changed = self._store.call(_CHANGE_KEY, id=key_id, expires=expires, name=name).key
        if changed is None:
            raise not_found("A key with this id")
        return msgspec.json.decode(changed, type=KeyRecord)

    def list(self) -> builtins.list[tuple[KeyRecord, Account]]:
        """Every key with its account, by account and then by age."""
        keys = self._keys(self._redis.hvals(self._names.key_ids))
        keys.sort(key=lambda key: (key.account, key.created))
        stored = self._redis.mget([self._names.account + key.account for key in keys]) if keys else []
        decode = msgspec.json.Decoder(Account).decode
        return [(key, decode(account)) for key, account in zip(keys, stored, strict=True) if account]

    def find(self, target: str) -> builtins.list[KeyRecord]:
        """The keys that `target` names: one by its id or secret, or all of an account's."""
        keys = self._keys([self._redis.hget(self._names.key_ids, target), digest(target).encode()])
        keys = keys or self.keys_of(target)
        if not keys:
            raise not_found("A key or an account of that name with keys")
        return keys

    def find_one(self, target: str) -> KeyRecord:
        keys = self.find(target)
        if len(keys) > 1:
            ids = ", ".join(key.id for key in keys)
            raise invalid(f"The account has several keys. Name one of them: {ids}.")
        return keys[0]

    def rotate(self, target: str) -> tuple[str, KeyRecord]:
        """Replace one key by a new one like it. Requests under way with the old key continue."""
        old = self.find_one(target)
        made = self.create(
            old.account,
            role=old.role,
            expires=old.expires,
            key_name=old.name,
            frontend=old.frontend,
            self_made=old.self_made,
        )
        self._delete(old)
        return made

    def revoke(self, target: str) -> builtins.list[KeyRecord]:
        """Delete keys and end their requests. The account keeps its tier, usage and stored data."""
        keys = self.find(target)
        for key in keys:
            self._delete(key)
            self._end_requests(key)
        return keys

    def suspend(self, name: str) -> Account:
        """Refuse the account from now on, and end its requests. It keeps its keys and all that it stored."""
        account = self.update(name, state="suspended")
        self._end_all_requests(name, self.keys_of(name))
        return account

    @contextmanager
    def deleting(self, name: str) -> Iterator[None]:
        """Delete an account and its keys, and end its requests, so that it can store nothing more.

        Its name stays listed until the block has deleted what it stored, so a failure can be tried again.
        """
        if self._redis.zscore(self._names.accounts, name) is None:
            raise not_found(f"The account {name!r}", "name")
        keys = self.keys_of(name)
        for key in keys:
            self._delete(key)
        self._end_all_requests(name, keys)
        self._remove(name)
        self._redis.delete(self._names.limits + name)
        yield
        if self.account(name) is None:  # unless it was created again meanwhile
            self._redis.zrem(self._names.accounts, name)

    def _end_requests(self, key: KeyRecord) -> None:
        # A frontend's requests are in its people's accounts.
        cancel_account(self._store, None if key.frontend else key.account, key.id)

    def _end_all_requests(self, name: str, keys: Sequence[KeyRecord]) -> None:
        cancel_account(self._store, name)
        for key in keys:
            if key.frontend:
                self._end_requests(key)

    def _keys(self, digests: Sequence[bytes | None]) -> builtins.list[KeyRecord]:
        names = [self._names.key + each.decode() for each in digests if each]
        decode = msgspec.json.Decoder(KeyRecord).decode
        return [decode(stored) for stored in self._redis.mget(names) if stored] if names else []

    def _delete(self, key: KeyRecord) -> None:
        if hashed := self._redis.hget(self._names.key_ids, key.id):
            # Not a transaction: a full Redis refuses those, and revoking must still work.
            with self._redis.pipeline(transaction=False) as pipe:
                pipe.delete(self._names.key + hashed.decode())
                pipe.hdel(self._names.key_ids, key.id)
                pipe.srem(self._names.account_keys + key.account, key.id)
                pipe.execute()


def check_key_name(name: str) -> None:
    if len(name) > MAX_KEY_NAME_CHARS or not name.isprintable():
        raise invalid(f"A key's name has up to {MAX_KEY_NAME_CHARS} printable characters.", "name")
