"""How often a constrained reply is valid: through the gateway, beside llama-server's own fields.

Run `python -m benchmarks.constraints`. Both sides get the same prompts, seeds and engine. Replies are judged
by Python's `re` and by stock jsonschema with its format checks, not by the gateway's own check. An error
from the gateway is counted, so that check cannot hide a bad grammar.
"""

import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import requests
from jsonschema import Draft202012Validator

from benchmarks.constraints_cases import patterns, schemas
from tests.support.gateway import Gateway
from tests.support.parts import llama_server, redis_server

MAX_TOKENS = 64
OUTCOMES = ("valid", "invalid", "error", "cut by length")


def outcome(response: requests.Response, form: str | dict[str, Any]) -> str:
    if not response.ok:
        return "error"
    choice = response.json()["choices"][0]
    if choice["finish_reason"] == "length":
        return "cut by length"
    text = choice["message"]["content"] or ""
    if isinstance(form, str):
        return "valid" if re.fullmatch(form, text) else "invalid"
    try:
        value = json.loads(text)
    except ValueError:
        return "invalid"
    judge = Draft202012Validator(form, format_checker=Draft202012Validator.FORMAT_CHECKER)
    return "valid" if judge.is_valid(value) else "invalid"


def main() -> None:
    cases = [("regex", "regex", f"Write only {what}.", form) for what, form in patterns()]
    cases += [
        ("json", "json_schema", f"Make up a short JSON record of {what}.", form) for what, form in schemas()
    ]
    counts: dict[tuple[str, str], Counter[str]] = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        redis_server(Path(folder)) as redis,
        llama_server(folder, slots=1, context=512) as engine,
        Gateway(folder, redis.url, [engine]) as gateway,
    ):
        for seed, (kind, field, prompt, form) in enumerate(cases):
            messages = [{"role": "user", "content": prompt}]
            body = {"messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0.7, "seed": seed}
            replies = {
                "gateway": gateway.chat(**body, structured_outputs={kind: form}),
                "engine": requests.post(
                    f"{engine.url}/v1/chat/completions", json=body | {field: form}, timeout=300
                ),
            }
            for side, response in replies.items():
                result = outcome(response, form)
                counts.setdefault((kind, side), Counter())[result] += 1
                if side == "gateway" and result != "valid":
                    print(f"{result}: {form}\n  {response.text[:400]}", flush=True)
    print(f"| Constraint | Through | {' | '.join(OUTCOMES)} | valid, of those not cut |\n{'|---' * 7}|")
    for (kind, side), count in counts.items():
        rate = count["valid"] / max(count.total() - count["cut by length"], 1)
        print(f"| {kind} | {side} | {' | '.join(str(count[name]) for name in OUTCOMES)} | {rate:.1%} |")


if __name__ == "__main__":
    main()
