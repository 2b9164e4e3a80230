"""Makes one program for Redis of a Lua script and the modules that it requires.

A feature keeps its scripts in `lua/` and the modules that they share in `lua/lib/`. Redis has no `require`,
so linking puts each module in front of the script, once. It also fills in two kinds of names: `K.job` becomes
that key's name (names.py), and `CONST.LEASE_MS` the value that Python gives for it.

The program is loaded as a Redis function. Unlike a script, that keeps its modules between calls, and making
them anew would be a third of Redis's work. A module still behaves as if it ran in each call, by this rule:
a top-level line that sets a lower-case variable or field runs again at the start of every call. So constants
are written in capitals, and are never changed.
"""

import bisect
import hashlib
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import msgspec
from msgspec import Struct

from llm_server.store.names import Names

_REQUIRE = re.compile(r"\brequire\('(\w+)\.(\w+)'\)")
_VARIABLE = re.compile(r"local ([a-z]\w*(?:, [a-z]\w*)*)(?: = (.*?))?(?: --.*)?")
_FIELD = re.compile(r"([a-z]\w*\.[a-z]\w*) = (.*?)(?: --.*)?")
_MODULE = re.compile(r"module_\w+")

# Modules are made in the first call, since Redis offers its commands only then.
_OPENING = "local argv, run; local function make() local each_call = {}"
_SCRIPT = "return function() for i = 1, #each_call do each_call[i]() end"
_CLOSING = "end end; local function main(_, args) argv, run = args, run or make(); return run() end"

# Read with the code, so that an upgrade in place cannot give a running process the next version's scripts.
SOURCES = {
    f"{feature.name}/{folder}/{file.name}": file.read_text(encoding="utf-8")
    for feature in files("llm_server").iterdir()
    for folder in ("lua", "lua/lib")
    if feature.joinpath(folder).is_dir()
    for file in feature.joinpath(folder).iterdir()
    if file.name.endswith(".lua")
}


class Program(Struct, frozen=True):
    function: str  # its name in Redis, which changes with its text
    library: str  # for FUNCTION LOAD. It replaces any other version of the script under the same key prefix.
    script: str  # the same program, for EVAL
    parts: list[tuple[int, str]]  # the line before each file's first, and that file's path

    def place(self, line: int) -> str:
        """The file and line that a line of the program came from."""
        offset, path = self.parts[max(0, bisect.bisect_left(self.parts, (line, "")) - 1)]
        return f"{path}:{line - offset}"


def link(path: str, key_prefix: str, constants: Mapping[str, object]) -> Program:
    shebang, _, body = SOURCES[path].partition("\n")
    lines = [shebang, _OPENING]
    parts: list[tuple[int, str]] = []

    def with_modules(text: str) -> list[str]:
        return _REQUIRE.sub(lambda match: add_module(match[1], match[2]), text).splitlines()

    def add_module(feature: str, name: str) -> str:
        module_path, variable = f"{feature}/lua/lib/{name}.lua", f"module_{feature}_{name}"
        if all(module_path != linked for _, linked in parts):
            text = [_for_each_call(line, name) for line in with_modules(SOURCES[module_path])]
            parts.append((len(lines) + 1, module_path))
            lines.extend([f"local {variable} = (function()", *text, "end)()"])
        return variable

    text = with_modules(body)
    parts.append((len(lines), path))
    names = Names().prefixed(key_prefix)
    source = "\n".join([*lines[1:], _SCRIPT, *text, _CLOSING]).replace("ARGV", "argv")
    source = re.sub(r"\bK\.(\w+)", lambda match: _literal(getattr(names, match[1])), source)
    source = re.sub(r"\bCONST\.([A-Z_]+)\b", lambda match: _literal(constants[match[1]]), source)
    function, flags = _name(key_prefix, path, shebang, source), re.findall(r"[=,]([\w-]+)", shebang)
    options = f"function_name = '{function}', callback = main, flags = {{{', '.join(map(_literal, flags))}}}"
    library = f"#!lua name={_name(key_prefix, path)}\n{source}\nredis.register_function({{ {options} }})"
    return Program(function, library, f"{shebang}\n{source}\nreturn main(nil, ARGV)", parts)


def _for_each_call(line: str, module: str) -> str:
    """A module's line, changed so that any variable or field that it sets is set anew in each call."""
    variable = _VARIABLE.fullmatch(line)
    if not (match := variable or _FIELD.fullmatch(line)):
        return line
    target, value = match[1], match[2] or "nil"
    if target == module or _MODULE.fullmatch(value):
        return line
    declaration = f"local {target}; " if variable else ""
    return f"{declaration}each_call[#each_call + 1] = function() {target} = {value} end"


def _name(*facts: str) -> str:
    return "llm_server_" + hashlib.sha1("\n".join(facts).encode()).hexdigest()[:20]


def _literal(value: Any) -> str:
    """A number, an ASCII string or a flat Struct, as Lua writes it."""
    if isinstance(value, Struct):
        fields = msgspec.to_builtins(value).items()
        return "{" + ", ".join(f"{name} = {_literal(each)}" for name, each in fields) + "}"
    return msgspec.json.encode(value).decode()
