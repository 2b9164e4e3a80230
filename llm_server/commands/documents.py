"""`documents`: document caches, through a running server's HTTP routes."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
import msgspec

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import as_served
from llm_server.commands.tables import print_table
from llm_server.errors import SetupError
from llm_server.runtime import listener

SUFFIXES = (".txt", ".text", ".md", ".markdown")  # of the files that are taken from a folder

_paths = click.argument(
    "paths", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)


class Server:
    def __init__(self, url: str, key: str, *, local: bool) -> None:
        self._local = local
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._key = key.strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError("The key has characters that no key has. Copy it again.")

    def call(self, method: str, *path: str, body: object = None) -> Any:
        import requests

        url = "/".join([f"{self._url}/v1/document-caches", *[quote(part, safe="") for part in path]])
        headers = {"authorization": f"Bearer {self._key}"}
        try:
            with requests.Session() as http:
                http.trust_env = not self._local  # admin.key must not leave this machine through a proxy
                http.auth = lambda request: request  # or a login from ~/.netrc would replace the header
                response = http.request(method, url, json=body, headers=headers, timeout=(10, None))
        except requests.RequestException as error:
            raise SetupError(f"No answer from {self._url} ({type(error).__name__}). Is it serving?") from None
        try:
            answer = response.json()
            if not response.ok:
                raise SetupError(answer["error"]["message"])
        except (ValueError, KeyError, TypeError):
            raise SetupError(
                f"{self._url} answered {response.status_code}, and not as llm-server does."
            ) from None
        return answer


def with_server(command: Callable[..., None]) -> Callable[..., None]:
    @click.option(
        "--url",
        envvar="LLM_SERVER_URL",
        show_envvar=True,
        metavar="URL",
        help="Default: the one serving here.",
    )
    @click.option(
        "--key",
        envvar="LLM_SERVER_API_KEY",
        show_envvar=True,
        metavar="KEY",
        help="Without --url, the default is admin.key.",
    )
    @with_settings
    @functools.wraps(command)
    def run(load: Load, url: str | None, key: str | None, **options: Any) -> None:
        from llm_server.embedded.data_folder import DataFolder

        local = not url
        if not url:
            server = as_served(load()).server
            url = listener.url(
                {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.host, server.host), server.port
            )
            admin_key = DataFolder(server).admin_key
            key = key or (admin_key.read_text() if admin_key.is_file() else None)
        if not key:
            raise SetupError("Give a key, with --key or in LLM_SERVER_API_KEY.")
        command(server=Server(url, key, local=local), **options)

    return run


@click.group()
def documents() -> None:
    """Load documents once, and ask about them."""


@documents.command()
@click.argument("name")
@_paths
@click.option("--model", metavar="MODEL", help="Default: the first that the key may use.")
@click.option("--instructions", metavar="TEXT", help="In place of: answer from the documents and quote them.")
@with_server
def create(
    server: Server, name: str, paths: Sequence[Path], model: str | None, instructions: str | None
) -> None:
    """Make a cache of text and Markdown files, or of folders of them."""
    body = {"name": name, "model": model, "instructions": instructions, "documents": _read_all(paths)}
    _report(server.call("POST", body=body))


@documents.command()
@click.argument("name")
@_paths
@with_server
def add(server: Server, name: str, paths: Sequence[Path]) -> None:
    """Add files to a cache."""
    _report(server.call("POST", name, "documents", body={"documents": _read_all(paths)}))


@documents.command()
@click.argument("name")
@click.argument("question", nargs=-1, required=True)
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The longest answer.")
@click.option("--temperature", type=float, metavar="T")
@with_server
def ask(server: Server, name: str, question: Sequence[str], **options: float | None) -> None:
    """Print the answer to a question."""
    answer = server.call("POST", name, "query", body={"query": " ".join(question), **options})
    click.echo(answer["completion"])
    if answer["finish_reason"] == "length":
        click.echo("The answer was cut off at the token limit.", err=True)


@documents.command("list")
@with_server
def list_caches(server: Server) -> None:
    """List the key's caches, and then those that are shared with it."""
    fields, answer = ("name", "model", "document_count", "cached_tokens"), server.call("GET")
    rows = [
        [*[cache[field] for field in fields], cache.get("owner", "-"), _audience(cache)]
        for cache in (*answer["data"], *answer.get("shared", ()))  # an older server has no sharing
    ]
    print_table(("NAME", "MODEL", "DOCUMENTS", "TOKENS", "OWNER", "SHARED WITH"), rows)


@documents.command()
@click.argument("name")
@click.option("--team", metavar="TEAM", help="Your own team or, with an admin key, any.")
@click.option("--everyone", is_flag=True, help="Every account.")
@with_server
def share(server: Server, name: str, team: str | None, everyone: bool) -> None:
    """Let a team, or everyone, ask about a cache."""
    if bool(team) == everyone:
        raise click.UsageError("Give either --team TEAM or --everyone.")
    cache = server.call("POST", name, "share", body={"team": team, "everyone": everyone})
    click.echo(f"{name} is shared with {_audience(cache)}")


@documents.command()
@click.argument("name")
@with_server
def unshare(server: Server, name: str) -> None:
    """Make a cache private again."""
    server.call("DELETE", name, "share")
    click.echo(f"{name} is private")


@documents.command()
@click.argument("name")
@with_server
def delete(server: Server, name: str) -> None:
    """Delete a cache and its saved state."""
    server.call("DELETE", name)
    click.echo(f"Deleted {name}")


@documents.command()
@click.argument("name")
@with_server
def export(server: Server, name: str) -> None:
    """Print a cache as JSON."""
    click.echo(msgspec.json.format(msgspec.json.encode(server.call("GET", name, "export"))))


@documents.command("import")
@click.argument("path", metavar="FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", metavar="NAME", help="Default: as in the file.")
@click.option("--model", metavar="MODEL", help="Default: as in the file.")
@with_server
def import_cache(server: Server, path: Path, **changes: str | None) -> None:
    """Make a cache from a file that `export` wrote."""
    try:
        body = msgspec.json.decode(_read(path), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"{path}: this is not an export of a document cache ({error})") from None
    _report(server.call("POST", body=body | {field: value for field, value in changes.items() if value}))


def _read_all(paths: Sequence[Path]) -> list[dict[str, str]]:
    """Read files as documents. Each id is a relative path, so that the server learns no local paths."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append((path.name, path))
            continue
        inside = [
            (file.relative_to(path).as_posix(), file)
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in SUFFIXES and file.is_file()
            if not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not inside:
            raise SetupError(f"{path}: there are no files in it that end in {', '.join(SUFFIXES)}")
        found += inside
    uses = Counter(id for id, _ in found)
    return [
        {
            "id": click.format_filename(id if uses[id] == 1 else f"{file.parent.name}/{id}"),
            "text": _read(file),
        }
        for id, file in found
    ]


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or text.startswith(("%PDF-", "{\\rtf")):
        raise SetupError(f"{path}: this is not UTF-8 text. Save it as plain text or Markdown, in UTF-8.")
    if not text:
        raise SetupError(f"{path}: the file is empty")
    return text


def _audience(cache: dict[str, Any]) -> str:
    if not (shared_with := cache.get("shared_with")):
        return "-"
    return f"team {shared_with['team']}" if "team" in shared_with else "everyone"


def _report(cache: dict[str, Any]) -> None:
    notes = {"added": "added", "duplicates": "there already", "filtered": "left out by its filters"}
    changes = ", ".join([f"{cache[field]} {note}" for field, note in notes.items() if cache[field]])
    count = cache["document_count"]
    click.echo(
        f"{cache['name']}: {count} document{'s' * (count != 1)}, {cache['cached_tokens']} tokens ({changes})"
    )
