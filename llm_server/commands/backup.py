"""`backup` and `restore`: all that users stored, in one file."""

import signal
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served, open_store, require_supported_redis
from llm_server.config import MIB
from llm_server.errors import SetupError

if TYPE_CHECKING:
    from llm_server.backup.archive import Manifest

TIMEOUT_SECONDS = 60  # one value can be tens of megabytes

_file_argument = click.argument("file", type=click.Path(path_type=Path))


@click.command()
@_file_argument
@with_settings
def backup(load: Load, file: Path) -> None:
    """Write all that users stored to FILE. The service can go on running."""
    from llm_server.backup.restoring import require_no_unfinished_restore
    from llm_server.backup.writing import write_backup

    config = as_served(load())
    _clean_up_when_stopped()
    with (
        open_store(config.server) as store,
        closing(store.with_own_connection(timeout=TIMEOUT_SECONDS)) as patient,
    ):
        require_no_unfinished_restore(store)
        manifest, missing = write_backup(patient, config, file.absolute())
    click.echo(f"Wrote {file}: {_contents(manifest)}", err=True)
    if missing:
        raise SetupError(
            f"The backup lacks {len(missing)} of the stored files, such as {missing[0]}, which are "
            f"not in {config.server.files_path}. Is that the server's files_dir?"
        )


@click.command()
@_file_argument
@with_settings
def restore(load: Load, file: Path) -> None:
    """Read the backup FILE into an empty Redis and into files_dir."""
    from llm_server.backup.archive import open_verified
    from llm_server.backup.restoring import restore_backup

    config = as_served(load())
    _clean_up_when_stopped()
    with (
        open_verified(file) as archive,
        open_store(config.server) as store,
        closing(store.with_own_connection(timeout=TIMEOUT_SECONDS)) as patient,
    ):
        require_supported_redis(store.redis.info())
        restore_backup(patient, config, archive)
    made = datetime.fromtimestamp(archive.manifest.created, UTC)
    click.echo(f"Restored the backup of {made:%Y-%m-%d %H:%M} UTC: {_contents(archive.manifest)}", err=True)


def _clean_up_when_stopped() -> None:
    """Treat these signals as Ctrl-C, after which half-done work is removed. nohup is respected."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def _contents(manifest: "Manifest") -> str:
    size = (manifest.key_bytes + manifest.file_bytes) / MIB
    return f"{manifest.keys:,} Redis keys and {manifest.files:,} files, {size:,.1f} MiB in all"
