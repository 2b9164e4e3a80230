"""Reading a backup into an empty Redis. What can be checked is checked first, and a failure is undone."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from llm_server.backup.archive import Archive, Piece
from llm_server.backup.contents import PAGE, is_under, lasting_names, pages_of, stored_names
from llm_server.backup.rebuild import rebuild
from llm_server.config import MIB, Config
from llm_server.errors import SetupError
from llm_server.records import disk
from llm_server.store.connection import Store, execute_unquoted
from llm_server.store.free_space import require_room
from llm_server.store.names import Names


def restore_backup(store: Store, config: Config, archive: Archive) -> None:
    _require_empty(store)
    _require_room(store, config, archive)
    evicted = store.redis.info("stats")["evicted_keys"]
    root = config.server.files_path
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Files are put in place last, so that a failure leaves alone those that files_dir has already.
    with tempfile.TemporaryDirectory(prefix=".restore-", dir=root) as staging:
        if not store.redis.sadd(store.names.restoring, ""):
            raise _unfinished()
        try:
            for name, member in archive.files():
                with disk.create(Path(staging, name)) as file:
                    shutil.copyfileobj(member, file, MIB)
                    disk.sync(file)
            _load_keys(store, archive)
            rebuild(store, replace(config, server=replace(config.server, files_dir=staging)))
            if store.redis.info("stats")["evicted_keys"] != evicted:
                raise SetupError("Redis evicted keys to make room. Raise its maxmemory, and set noeviction.")
            _move_files(Path(staging), root)
        except BaseException:
            for name in lasting_names(store.names):
                for keys in pages_of(store, name):
                    store.redis.unlink(*keys)
            store.redis.unlink(store.names.restoring)
            raise
        store.redis.unlink(store.names.restoring)


def require_no_unfinished_restore(store: Store) -> None:
    if store.redis.exists(store.names.restoring):
        raise _unfinished()


def _unfinished() -> SetupError:
    return SetupError(
        "A restore into this Redis is running, or was killed and left only a part. "
        "If it was killed, restore again into a new data folder, Redis or redis_prefix."
    )


def _require_empty(store: Store) -> None:
    require_no_unfinished_restore(store)
    for name in lasting_names(store.names):
        if any(pages_of(store, name)):
            raise SetupError(
                f"This Redis is not empty: it has data under {name!r}. "
                "Restore into a new data folder, Redis or redis_prefix, before the first start."
            )
    now_ms = store.redis.time()[0] * 1000
    if any(store.redis.zcount(name, now_ms, "+inf") for name in (store.names.webs, store.names.workers)):
        raise SetupError("llm-server is running on this Redis. Stop it first.")


def _require_room(store: Store, config: Config, archive: Archive) -> None:
    manifest, memory = archive.manifest, store.redis.info("memory")
    if 0 < memory.get("maxmemory", 0) < memory["used_memory"] + manifest.key_bytes:
        raise SetupError(
            f"Redis has too little memory: its maxmemory is {memory['maxmemory'] / MIB:,.1f} MiB, it uses "
            f"{memory['used_memory'] / MIB:,.1f} MiB, and the backup has {manifest.key_bytes / MIB:,.1f} MiB."
        )
    # The embedded Redis writes a second copy of its file as it grows, and may share a disk with the files.
    redis_bytes = 0 if config.server.redis_url else 2 * manifest.key_bytes
    require_room(config.server.files_path, config.storage, manifest.file_bytes + redis_bytes)
    if redis_bytes:
        require_room(Path(config.server.data_dir), config.storage, redis_bytes)


def _load_keys(store: Store, archive: Archive) -> None:
    prefix, known = store.server.redis_prefix.encode(), stored_names(Names())
    with store.redis.pipeline(transaction=False) as pipe:
        size = 0
        for piece in archive.pieces():
            if not any(is_under(piece.key, name) for name in known):
                kind = piece.key.partition(b":")[0].decode(errors="replace")
                raise SetupError(f"The backup has data that needs a newer llm-server: {kind[:100]!r}.")
            _add(pipe, prefix + piece.key, piece)
            size += sum(map(len, piece.items))
            if size > MIB or len(pipe) > PAGE:
                execute_unquoted(pipe)
                size = 0
        execute_unquoted(pipe)


def _add(pipe: Any, key: bytes, piece: Piece) -> None:
    if piece.first:
        pipe.unlink(key)  # a scan can give a key twice, and the later copy counts
    if piece.type == "zset":
        pipe.zadd(key, dict(zip(piece.items, piece.scores, strict=True)))
    else:
        command = {"string": "SET", "hash": "HSET", "list": "RPUSH", "set": "SADD"}[piece.type]
        pipe.execute_command(command, key, *piece.items)
    if piece.expires_ms:
        pipe.pexpireat(key, piece.expires_ms)


def _move_files(staging: Path, root: Path) -> None:
    for source in [path for path in staging.rglob("*") if path.is_file()]:
        target = root / source.relative_to(staging)
        target.parent.mkdir(mode=0o700, exist_ok=True)
        source.replace(target)
