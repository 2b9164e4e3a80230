"""Runs the contract suite, tools and constraints against a running engine, and reports in plain words.

python -m tests.support.engine_check http://gpu-1:8000 [--model NAME] [--context TOKENS]
"""

import argparse
import json
import os
import sys
import textwrap
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from llm_server.backends import discover
from llm_server.config import BackendConfig
from llm_server.errors import GatewayError

_VARIABLE = "TESTED_ENGINE"
_SUITES = {
    "test_contract.py": "The engine, through its adapter",
    "test_promises.py": "Requests through a gateway",
}
_FEATURES = {
    "has_template": "a chat template",
    "has_tools": "its own tool calls",
    "has_images": "images",
    "counts": "token counts",
    "embeds": "embeddings",
}


def given_engine():
    """The backend settings of the engine under check. None in an ordinary test run."""
    return json.loads(os.environ.get(_VARIABLE, "null"))


class Report:
    """A pytest plugin that prints one line for each check. A check is skipped if its feature is refused."""

    def __init__(self):
        self.outcomes = Counter()
        self._suite = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self):
        return "", "", ""  # in place of pytest's dots

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        file, _, name = report.nodeid.rpartition("/")[2].partition("::")
        if file != self._suite:
            self._suite = file
            print(f"\n{_SUITES[file]}")
        outcome = {"passed": "ok", "skipped": "refused", "failed": "FAILED"}[report.outcome]
        self.outcomes[outcome] += 1
        title, _, ids = name.removeprefix("test_").removesuffix("]").partition("[")
        case = ids.removeprefix("given").strip("-")
        print(f"  {outcome:8} {title.replace('_', ' ')}{f' ({case})' if case else ''}", flush=True)
        if not report.passed:
            print(textwrap.indent(_cause(report), " " * 13), flush=True)


def _cause(report):
    if report.skipped:
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).splitlines()
    return "\n".join(line[:300] for line in lines[:4] if line.strip())


def main():
    parser = argparse.ArgumentParser(prog="make test-engine", description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--model", help="its name, if the engine serves several")
    parser.add_argument("--context", type=int, help="in tokens, if the engine does not tell it")
    parser.add_argument("--kind", help="by default it is found by asking")
    parser.add_argument("--api-key-env", metavar="NAME", help="the variable that holds the engine's key")
    options, for_pytest = parser.parse_known_args()
    settings = {name: value for name, value in vars(options).items() if value}
    try:
        backend, info = discover(msgspec.convert(settings, BackendConfig))
    except (GatewayError, msgspec.ValidationError) as error:
        sys.exit(f"The engine cannot be checked: {getattr(error, 'detail', '') or error}")
    backend.close()
    features = ", ".join(words for field, words in _FEATURES.items() if getattr(info, field))
    print(f"{options.url} is {info.kind}, serving {info.model} with a context of {info.context:,} tokens.")
    print(f"It is taken to have: {features or 'raw completions only'}.", flush=True)

    os.environ[_VARIABLE] = json.dumps(settings)
    files = [str(Path(__file__).parents[1] / "backends" / name) for name in _SUITES]
    report = Report()
    status = pytest.main([*files, "-qq", "--no-summary", "--timeout=600", *for_pytest], plugins=[report])
    passed, refused, failed = (report.outcomes[each] for each in ("ok", "refused", "FAILED"))
    print(f"{passed} ok, {refused} refused with a 400 that names the field, {failed} failed.")
    sys.exit(status)


if __name__ == "__main__":
    main()
