"""When a worker offers to pause a reply that has a token limit."""

from types import SimpleNamespace

import pytest

from llm_server.backends import discover
from llm_server.config import BackendConfig, Config
from llm_server.generation import Text
from llm_server.scheduler.leases import Assignment, Caution, Claim, Lease, SlotCache
from llm_server.scheduler.payload import VERSION, JobPayload
from tests.prompt.conversations import prepared
from tests.support.scripted import ScriptedEngine
from workers import run as run_module
from workers.pause_budget import PauseBudget
from workers.pausing import renewal_of
from workers.run import Run

FAST, SLOW = [0.025] * 10, [0.1] * 10


@pytest.mark.parametrize(
    ("gaps", "max_tokens", "prompts", "kind"),
    [
        (FAST, 32, 1, None),
        ([1.2, *FAST], 32, 1, None),
        (FAST, 32, 2, "between"),
        (FAST, 200, 1, "inside"),
        (SLOW, 32, 1, "inside"),
        (SLOW, 16, 1, None),
    ],
    ids=["ends soon", "stood still once", "another call", "long", "slow engine", "few tokens left"],
)
def test_reply_that_is_about_to_end_is_not_interrupted(monkeypatch, gaps, max_tokens, prompts, kind):
    with ScriptedEngine(slots=1) as engine:
        current = discover(BackendConfig(engine.url))
    monitor = SimpleNamespace(current=current, config=Config(), pause_budget=PauseBudget())
    work = prepared(engines=[current[1]], messages=[], prompts=("Go",) * prompts, max_tokens=max_tokens).work
    lease = Lease("job", "token", 0, SlotCache(), Caution(1000, 1), Assignment())
    now = 0.0
    monkeypatch.setattr(run_module, "time", SimpleNamespace(monotonic=lambda: now))
    run = Run(JobPayload(VERSION, work, "m", "x", "s", (), 10), Claim(lease, b"", "", 0, 0), monitor, None)
    for gap in [2, *gaps]:  # the first is for reading the prompt
        now += gap
        run.output.raw.append(Text(" word"))
        run.note_progress()
    offer = renewal_of(run, now).report.offer
    assert (offer and offer.kind) == kind
