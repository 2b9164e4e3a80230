"""Accounts and their keys. A key's secret is shown once; only its SHA-256 is stored."""

import builtins
import hashlib
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import msgspec
from msgspec import Struct, structs

from llm_server.errors import invalid, not_found
from llm_server.store.connection import Store
from llm_server.store.queue import cancel_account

KeyRole = Literal["user", "admin", "read-only"]
ANONYMOUS = "(anonymous)"


class Account(Struct, frozen=True):
    name: str
    tier: str = "default"
    models: tuple[str, ...] = ()  # empty: all of them
    version: int = 1


class KeyRecord(Struct, frozen=True):
    id: str
    account: str
    role: KeyRole
    hint: str  # the secret's last characters, by which its holder can tell it
    created: int  # Unix time
    expires: int  # Unix time; 0 is never
    version: int = 1

    def expired(self, now: float) -> bool:
        return 0 < self.expires <= now


def digest(secret: str) -> str:
    # A secret has 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


class Accounts:
    """Whoever names a tier or a model here has checked it against the settings."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._redis = store.redis
        self._names = store.names

    def create(
        self,
        name: str,
        *,
        tier: str | None = None,
        models: Sequence[str] | None = None,
        role: KeyRole = "user",
        expires: int = 0,
    ) -> tuple[str, KeyRecord]:
        """Make a key, and its account if that is new. Returns the secret and what is stored of it."""
        if not (0 < len(name) <= 100 and name.isprintable() and name == name.strip()):
            raise invalid("A name has 1 to 100 printable characters, and no space at either end.", "name")
        if name.startswith(ANONYMOUS):
            raise invalid(f"The name {ANONYMOUS} is kept for callers without a key.", "name")
        secret = f"sk-{secrets.token_hex(24)}"
        key = KeyRecord(f"key_{secrets.token_hex(6)}", name, role, secret[-4:], int(time.time()), expires)
        with self._redis.pipeline() as pipe:
            account = _changed(self.account(name) or Account(name), tier, models)
            pipe.set(self._names.account + name, msgspec.json.encode(account))
            pipe.zadd(self._names.accounts, {name: 0})
            pipe.set(self._names.key + digest(secret), msgspec.json.encode(key))
            pipe.hset(self._names.key_ids, key.id, digest(secret))
            pipe.sadd(self._names.account_keys + name, key.id)
            pipe.execute()
        return secret, key

    def account(self, name: str) -> Account | None:
        stored = self._redis.get(self._names.account + name)
        return msgspec.json.decode(stored, type=Account) if stored else None

    def key(self, key_id: str) -> KeyRecord | None:
        return next(iter(self.keys([key_id])), None)

    def keys(self, ids: Sequence[str | bytes]) -> builtins.list[KeyRecord]:
        """Those that still exist."""
        return self._keys(self._redis.hmget(self._names.key_ids, ids)) if ids else []

    def update(self, name: str, *, tier: str | None = None, models: Sequence[str] | None = None) -> Account:
        account = self.account(name)
        if account is None:
            raise not_found(f"The account {name!r}", "name")
        account = _changed(account, tier, models)
        self._redis.set(self._names.account + name, msgspec.json.encode(account), xx=True)
        return account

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
        keys = keys or self._keys_of(target)
        if not keys:
            raise not_found("A key or an account of that name with keys")
        return keys

    def rotate(self, target: str) -> tuple[str, KeyRecord]:
        """Replace one key by a new one like it. Requests that the old one has sent go on."""
        old, *others = self.find(target)
        if others:
            ids = ", ".join(key.id for key in (old, *others))
            raise invalid(f"The account has several keys. Name one of them: {ids}.")
        made = self.create(old.account, role=old.role, expires=old.expires)
        self._delete(old)
        return made

    def revoke(self, target: str) -> builtins.list[KeyRecord]:
        """Delete keys and end their requests. The account keeps its tier, usage and stored things."""
        keys = self.find(target)
        for key in keys:
            self._delete(key)
            cancel_account(self._store, key.account, key.id)
        return keys

    @contextmanager
    def deleting(self, name: str) -> Iterator[None]:
        """Delete an account and its keys, and end its requests, so that it can store nothing more.

        Its name stays listed until the block has deleted what it stored, so a failure can be tried again.
        """
        if self._redis.zscore(self._names.accounts, name) is None:
            raise not_found(f"The account {name!r}", "name")
        for key in self._keys_of(name):
            self._delete(key)
        cancel_account(self._store, name)
        self._redis.delete(self._names.account + name, self._names.limits + name)
        yield
        if self.account(name) is None:  # or it has been made anew meanwhile
            self._redis.zrem(self._names.accounts, name)

    def _keys_of(self, name: str) -> builtins.list[KeyRecord]:
        return self.keys(sorted(self._redis.smembers(self._names.account_keys + name)))

    def _keys(self, digests: Sequence[bytes | None]) -> builtins.list[KeyRecord]:
        names = [self._names.key + each.decode() for each in digests if each]
        decode = msgspec.json.Decoder(KeyRecord).decode
        return [decode(stored) for stored in self._redis.mget(names) if stored] if names else []

    def _delete(self, key: KeyRecord) -> None:
        if hashed := self._redis.hget(self._names.key_ids, key.id):
            # A full Redis refuses any transaction, and revoking must work then most of all.
            with self._redis.pipeline(transaction=False) as pipe:
                pipe.delete(self._names.key + hashed.decode())
                pipe.hdel(self._names.key_ids, key.id)
                pipe.srem(self._names.account_keys + key.account, key.id)
                pipe.execute()


def _changed(account: Account, tier: str | None, models: Sequence[str] | None) -> Account:
    return structs.replace(
        account, tier=tier or account.tier, models=account.models if models is None else tuple(models)
    )
