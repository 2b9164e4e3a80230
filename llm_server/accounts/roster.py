"""Reading a table of people and keys, as a spreadsheet or a database saves it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from llm_server.config import MIB
from llm_server.errors import GatewayError, invalid
from llm_server.runtime.pacing import yield_to_loop

MAX_BYTES = 16 * MIB
MAX_ROWS = 20_000
_MAX_TITLE_ROWS = 20  # above the heading
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # a file is in the first in which it is valid

# Each column's headings, in lower case and without spaces or signs. The first that a file has is used.
_HEADINGS = {
    "name": ("account", "accountname", "username", "user", "login", "name", "fullname", "userid"),
    "email": ("email", "emailaddress", "useremail", "mail"),
    "tier": ("tier",),
    "team": ("team", "teamname", "teamalias"),
    "models": ("models",),
    "expires": ("expires", "expiry", "expiresat"),
    "key": ("key", "apikey"),
    "secret": ("secret",),
    "sha256": ("sha256", "keysha256", "keyhash", "hash", "token"),
    "label": ("label", "keyalias"),
    "hint": ("keyname",),  # LiteLLM's "sk-...abcd"
    "blocked": ("blocked",),
}
_SPACES = re.compile(r"[^\S\r\n]+")  # no-break ones too, as in text that was copied from a page
_KNOWN = {heading for headings in _HEADINGS.values() for heading in headings}
_NAMING = {heading for column in ("name", "email", "label") for heading in _HEADINGS[column]}


class RosterRow(Struct, frozen=True):
    number: int  # as a spreadsheet shows it
    cells: dict[str, str]  # by column, without the empty ones
    problem: str = ""


class Roster(Struct, frozen=True):
    rows: list[RosterRow]
    notes: list[str]  # how the file was read, where the operator might have meant otherwise


def bad_file(message: str) -> GatewayError:
    return invalid(message, code="invalid_csv")


def read_roster(data: bytes) -> Roster:
    if len(data) > MAX_BYTES:
        raise bad_file(f"The file is larger than {MAX_BYTES // MIB} MiB.")
    text, notes = _decoded(data)
    delimiter, heading_row = _layout(text)
    lines = _lines(text, delimiter)
    heading = next(islice(lines, heading_row - 1, None))
    columns = _columns(heading)
    if unused := [repr(cell[:40]) for at, cell in enumerate(heading) if cell and at not in columns.values()]:
        notes.append(f"These columns were not used: {', '.join(unused[:50])}.")
    rows: list[RosterRow] = []
    for number, line in enumerate(lines, heading_row + 1):
        if not any(line) or line == heading:
            continue
        if len(rows) == MAX_ROWS:
            raise bad_file(f"The file has more than {MAX_ROWS:,} rows. Split it.")
        cells = {column: line[at] for column, at in columns.items() if at < len(line) and line[at]}
        too_long = (
            f"It has more cells than the heading. Put a cell that holds {delimiter!r} in quotation marks."
        )
        rows.append(RosterRow(number, cells, too_long if any(line[len(heading) :]) else ""))
    if not rows:
        raise bad_file("The file has no rows below its heading.")
    return Roster(rows, notes)


def _decoded(data: bytes) -> tuple[str, list[str]]:
    from charset_normalizer import from_bytes  # here, so that a process that imports no file does not load it

    # The library's own choice goes by how likely the text looks, which garbles some short files of names.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    match = min(matches, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in str(match):
        raise bad_file("The file is not text. In the spreadsheet, save it as CSV UTF-8.")
    guess = "The file is not UTF-8, and was read as Windows-1252. If names look wrong, save it as CSV UTF-8."
    return unicodedata.normalize("NFC", str(match)), [guess] * (match.encoding == "cp1252")


def _layout(text: str) -> tuple[str, int]:
    """The delimiter and the heading's row: those that give the most known headings."""
    most, layout = 0, None
    for delimiter in ",;\t|":
        with suppress(GatewayError):  # under a wrong delimiter, quotation marks need not pair up
            for number, line in enumerate(islice(_lines(text, delimiter), _MAX_TITLE_ROWS + 1), 1):
                known = _KNOWN.intersection(map(_plain, line))
                if len(known) > most and known & _NAMING:
                    most, layout = len(known), (delimiter, number)
    if layout is None:
        raise bad_file("The file has no heading with a column 'name' or 'email'. Add one as its first row.")
    return layout


def _lines(text: str, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = 0
    try:
        for number, line in enumerate(reader, 1):
            yield [_SPACES.sub(" ", cell).strip() for cell in line]
            if number % 1000 == 0:
                yield_to_loop()
    except csv.Error as error:
        raise bad_file(f"Row {number + 1} cannot be read: {error}. Is a quotation mark left open?") from None


def _columns(heading: list[str]) -> dict[str, int]:
    plain, columns = [*map(_plain, heading)], {}
    for column, headings in _HEADINGS.items():
        if found := next((each for each in headings if each in plain), None):
            if plain.count(found) > 1:
                raise bad_file(f"Two columns have the heading {heading[plain.index(found)]!r}.")
            columns[column] = plain.index(found)
    return columns


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading[:100].casefold())
