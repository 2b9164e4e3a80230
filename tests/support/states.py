"""What the tests of saved prompts and document caches share."""

import os
import secrets
from contextlib import contextmanager

from tests.support.gateway import Gateway
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine


def words(count):
    """Text that nothing else begins with: `count` tokens on the scripted engine, and four bytes a token."""
    return " ".join(secrets.token_hex(2)[:3] for _ in range(count))


def turns(system, *texts):
    """A system message, then the user and the assistant in turn."""
    rest = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *rest]


def usage(response):
    assert response.status_code == 200, response.text
    return response.json()["usage"]


def cached(response):
    return usage(response)["prompt_tokens_details"]["cached_tokens"]


def read(response):
    return usage(response)["prompt_tokens"] - cached(response)


def files(engine):
    return sorted(engine.state_dir.glob("llm-*.state"))


def actions(engine, kind):
    return [name for action, _, name in engine.actions if action == kind]


def displace(gateway):
    """Another account's short request takes the engine's only slot."""
    usage(gateway.chat("Hi", key=gateway.new_key()))


def restart(gateway):
    """Returns once the engine is back, which the workers may not have noticed."""
    gateway.engine.stop()
    gateway.engine.start()
    wait_until(lambda: gateway.chat("Hi", max_tokens=1).ok)


@contextmanager
def saving_gateway(folder, redis_url, *, reachable=True, engine=(), **settings):
    """On a scripted llama.cpp with one slot, as the models "chat" and, in that format, "instruct"."""
    state_dir = folder / "states"
    os.makedirs(state_dir)
    with ScriptedEngine(**{"slots": 1, "state_dir": state_dir} | dict(engine)) as scripted:
        backends = [
            {"url": scripted.url, "state_dir": str(state_dir) if reachable is True else reachable or ""}
        ]
        models = {
            "chat": {"backends": backends},
            "instruct": {"backends": backends, "prompt_format": "instruct"},
        }
        with Gateway(folder, redis_url, [scripted], models=models, **settings) as gateway:
            yield gateway
