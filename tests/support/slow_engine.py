"""A scripted engine that takes a set time to load, for a model's `command`.

    [models.a]
    command = ["python", "tests/support/slow_engine.py", "--port", "{port}", "--load-seconds", "2"]

`command("a", load_seconds=2, pace=0.01)` gives that list. It takes the options of scripted.py, asks for the
key that its launcher gives it, and listens only once it has loaded. Its own options:

    --fails oom|hang    it ends with an error at the end of its load, or never listens
    --fails-while FILE  it does so only while that file exists
    --warms N           it listens, but generates nothing until it has answered /health N times with a 503
    --trace FILE        appends a line "TIME start|ready|stop MODEL PID" at each of those moments
    --spawns            leaves a daemon in a session of its own, traced as "spawn"
    --tokens N          each reply is the numbers from 0 to N - 1, and goes on from where it was paused
"""

import argparse
import os
import re
import signal
import sys
import time
from pathlib import Path

STARTED = time.monotonic()


def command(model, **options):
    words = [sys.executable, "-P", __file__, "--port", "{port}", "--model", model]
    for name, value in options.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


def read_trace(path):
    """(time, event, model, pid) for each line."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [(float(at), event, model, int(pid)) for at, event, model, pid in map(str.split, lines)]


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model", default="scripted")
    parser.add_argument("--load-seconds", type=float, default=0)
    parser.add_argument("--fails", choices=["oom", "hang"])
    parser.add_argument("--fails-while", default="/")
    parser.add_argument("--trace", default=os.devnull)
    parser.add_argument("--warms", type=int, default=0)
    parser.add_argument("--spawns", action="store_true")
    parser.add_argument("--tokens", type=int)
    own, rest = parser.parse_known_args()

    def trace(event):
        with open(own.trace, "a") as file:
            print(time.time(), event, own.model, os.getpid(), file=file)

    def stop(*_):
        trace("stop")
        os._exit(0)

    trace("start")
    if own.spawns and not os.fork():
        os.setsid()
        if not os.fork():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            trace("spawn")
            time.sleep(300)
        os._exit(0)
    signal.signal(signal.SIGTERM, stop)
    print(f"loading {own.model}", flush=True)

    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.support.scripted import Options, ScriptedEngine
    from tests.support.scripted_http import Refused

    defaults, options = Options(), {"weights": own.model, "api_key": os.environ.get("ENGINE_API_KEY", "")}
    for flag, value in zip(rest[::2], rest[1::2], strict=True):
        name = flag.removeprefix("--").replace("-", "_")
        options[name] = type(getattr(defaults, name))(value)
    if own.tokens:
        options["reply"] = lambda seen: [
            f" {n}" for n in range(len(re.findall(r" \d+", seen.prompt)), own.tokens)
        ]

    def health(engine, http):
        own.warms -= 1
        if own.warms >= 0:
            raise Refused(503, "Loading model", "unavailable_error")
        engine.fault = None
        return {}

    if own.warms:
        options |= {"routes": {"/health": health}, "fault": "500"}
    time.sleep(max(0, STARTED + own.load_seconds - time.monotonic()))
    fails = own.fails if os.path.exists(own.fails_while) else None
    if fails == "oom":
        trace("stop")
        sys.exit(f"CUDA error: out of memory for /srv/models/{own.model}.gguf")
    if not fails:
        ScriptedEngine(model=own.model, **{"reply": f"I am {own.model}."} | options).start()
        trace("ready")
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
