import random
from collections import Counter

import pytest

from llm_server.errors import GatewayError
from llm_server.store import leases
from llm_server.store.admission import BATCH_PRIORITY, CacheBounds
from llm_server.store.health import report_down
from llm_server.store.queue import Failure, cancel_account
from tests.support.parts import wait_until
from tests.support.scheduler import WEB, Scheduler

BROKEN = Failure(502, "engine_error", "It broke.")


@pytest.fixture
def scheduler(redis_url):
    made = []

    def make(**slots):
        made.append(Scheduler(redis_url, **slots or {"a": 1}))
        return made[-1]

    yield make
    for each in made:
        each.store.close()


def accounts(served):
    return [job.account for job in served]


def test_newcomer_starts_on_one_of_the_next_slots_during_a_flood(scheduler):
    queue = scheduler()
    for _ in range(100):
        queue.submit("flood")
    queue.serve(30)
    assert queue.submit("light").ahead <= 1
    assert "light" in accounts(queue.serve(3))


def test_newcomers_are_served_in_order_of_arrival(scheduler):
    queue, names = scheduler(), ["z", "m", "x", "a", "q"]
    for name in names:
        queue.submit(name)
    assert accounts(queue.serve()) == names


def test_idle_time_earns_no_credit(scheduler):
    queue = scheduler()
    queue.submit("sleeper")
    for _ in range(100):
        queue.submit("steady")
    queue.serve(60)
    for _ in range(40):
        queue.submit("sleeper")
    assert 9 <= accounts(queue.serve(20)).count("sleeper") <= 11


@pytest.mark.parametrize("seed", range(4))
def test_backlogged_accounts_get_tokens_in_proportion_to_their_weights(scheduler, seed):
    draw, queue = random.Random(seed), scheduler(a=2, b=1)
    users = {f"u{n}": (draw.choice([1, 2, 3]), draw.choice([20, 60, 200])) for n in range(3)}

    def send(name):
        weight, size = users[name]
        queue.submit(name, weight=weight, prompt=draw.randint(1, size), output=size)

    for name in list(users) * 6:
        send(name)
    service, running = Counter(), []
    for _ in range(1200):
        running += queue.start()
        lease, job, _ = running.pop(draw.randrange(len(running)))
        written = draw.randint(1, job.output)
        queue.finish(lease, completion=written)
        service[job.account] += (job.prompt + 2 * written) / job.weight
        send(job.account)
    assert max(service.values()) < 1.1 * min(service.values())


def test_higher_priority_goes_first_and_batch_goes_last(scheduler):
    queue = scheduler()
    queue.submit("first")
    queue.submit("batch", priority=BATCH_PRIORITY, batch=True)
    queue.submit("usual")
    assert queue.submit("urgent", priority=5).ahead == 0
    assert accounts(queue.serve()) == ["first", "urgent", "usual", "batch"]


def test_account_at_max_running_waits_and_others_use_the_free_slots(scheduler):
    queue = scheduler(a=3)
    for _ in range(3):
        queue.submit("capped", max_running=1)
    queue.submit("other")
    running = queue.start()
    assert [job.account for _, job, _ in running] == ["capped", "other"]
    queue.finish(running[0][0])
    assert [job.account for _, job, _ in queue.start()] == ["capped"]


def test_full_queue_gives_up_the_heaviest_accounts_newest_job(scheduler):
    queue = scheduler()
    for _ in range(5):
        queue.submit("heavy", max_queue=4)
    newest = queue.last.request
    with pytest.raises(GatewayError, match="max_queue"):
        queue.submit("heavy", max_queue=4)
    queue.submit("light", max_queue=4)
    assert [(entry.request, entry.status) for entry in queue.ledger()] == [(newest, 429)]
    assert Counter(accounts(queue.serve())) == {"heavy": 4, "light": 1}


def test_job_that_one_backend_cannot_run_does_not_hold_up_others(scheduler):
    queue = scheduler(a=1, b=1)
    for _ in range(2):
        queue.submit("picky", unfit="b,")
    queue.submit("easy")
    assert [(job.account, backend) for _, job, backend in queue.start()] == [("picky", "a"), ("easy", "b")]


def test_job_goes_to_the_slot_that_holds_its_longest_prefix(scheduler):
    queue = scheduler(a=2, b=2)
    for _ in range(4):
        queue.submit("x")
    running = queue.start()
    for number, (lease, _, _) in enumerate(running):
        queue.finish(lease, hold=f"scope 900 system turn{number}")
    queue.submit("x", prefixes="next:1000 turn2:900 system:300")
    ((lease, _, backend),) = queue.start()
    assert (lease.slot, backend) == (running[2][0].slot, running[2][2])
    assert lease.hold.digests == ("system", "turn2")


@pytest.mark.parametrize(("slack", "place"), [(2048, 3), (0, 0)])
def test_held_prefix_bends_fair_order_only_within_bounds(scheduler, slack, place):
    queue, order = scheduler(), []
    queue.submit("warm", slack=slack)
    queue.submit("cold", slack=slack)
    for _ in range(10):
        queue.submit("warm", slack=slack, prefixes="long:900")
    while started := queue.start():
        lease, job, _ = started[0]
        order.append(job.account)
        queue.finish(lease, hold="scope 900 long")
    assert order[1:].index("cold") == place


def test_embedding_makes_every_slot_of_its_backend_unknown(scheduler):
    queue = scheduler(a=2)
    queue.submit("x")
    queue.submit("y", embeds=True)
    chat, embedding = queue.start()
    queue.finish(embedding[0])
    queue.finish(chat[0], hold="scope 900 long")
    queue.submit("x", prefixes="long:900")
    assert queue.start()[0][0].hold.scope == ""


def test_shared_job_runs_at_its_highest_waiters_priority_while_that_one_stays(scheduler):
    twin = {"entry": "e", "read": True, "share": True}
    for leaves, expected in [(False, ["first", "low", "usual"]), (True, ["first", "usual", "low"])]:
        queue = scheduler()
        queue.submit("first")
        queue.submit("usual")
        queue.submit("low", priority=-1, **twin)
        assert queue.submit("high", priority=1, **twin).cache == "shared"
        if leaves:
            queue.leave(queue.last.request)
        assert accounts(queue.serve()) == expected


def test_worker_that_lost_its_lease_changes_nothing(scheduler):
    queue = scheduler()
    queue.submit("x")
    ((lost, _, _),) = queue.start()
    queue.expire(lost)
    ((again, _, _),) = queue.start()
    queue.finish(lost, completion=999)
    assert queue.ledger() == []
    queue.finish(again)
    assert [(entry.status, entry.completion_tokens) for entry in queue.ledger()] == [(200, 10)]


def test_job_that_kills_every_worker_is_given_up(scheduler):
    queue = scheduler()
    queue.submit("x")
    while started := queue.start():
        queue.expire(started[0][0])
    assert [entry.code for entry in queue.ledger()] == ["worker_lost"]


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_steps_idles_no_slot_and_leaks_nothing(scheduler, seed):
    draw, queue = random.Random(seed), scheduler(a=2, b=1)
    caps, running, admitted = {"u0": 0, "u1": 1, "u2": 2, "u3": 0}, [], []
    redis, names = queue.redis, queue.names
    for _ in range(200):
        step = draw.choices(
            ["submit", "start", "finish", "fail", "expire", "leave", "revoke"], [16, 8, 8, 2, 2, 4, 1]
        )[0]
        if step == "submit":
            name = draw.choice(list(caps))
            terms = {"max_running": caps[name], "priority": draw.choice([0, 0, 1]), "max_queue": 12}
            terms |= {
                "unfit": draw.choice(["", "", "a,", "b,"]),
                "per_day": 10**9,
                "embeds": draw.random() < 0.1,
            }
            if draw.random() < 0.4:
                terms |= {
                    "entry": f"e{draw.randrange(8)}",
                    "read": True,
                    "share": True,
                    "store": CacheBounds(10**6, 2, 99),
                }
            try:
                queue.submit(name, **terms)
                admitted.append(queue.last.request)
            except GatewayError as error:
                assert error.code == "queue_full"
        elif step == "start":
            running += queue.start()
        elif step == "leave" and admitted:
            queue.leave(draw.choice(admitted[-10:]))
        elif step == "revoke":
            cancel_account(queue.store, draw.choice(list(caps)))
        elif running:
            lease, _, _ = running.pop(draw.randrange(len(running)))
            if step == "expire":
                queue.expire(lease)
            elif step == "fail":
                queue.finish(lease, prompt=0, completion=0, failure=BROKEN, fault="backend")
            else:
                queue.finish(lease)

        leased = Counter(queue.admissions[job.decode()].account for job in redis.zrange(names.leases, 0, -1))
        assert all(leased[name] <= cap for name, cap in caps.items() if cap)
        for backend, slots in queue.slots.items():
            free = redis.zcard(names.free + backend)
            assert free + redis.hlen(names.busy + backend) == slots
            for line in redis.zrange(names.lines, 0, -1) if free else []:
                if f"{backend}," not in line.decode():
                    for name in redis.zrange(names.line + line.decode(), 0, -1):
                        assert 0 < caps[name.decode()] == leased[name.decode()], "a slot idles"

    for lease, _, _ in running:
        queue.finish(lease)
    queue.serve()
    assert queue.leftovers() == []
    assert sorted(entry.request for entry in queue.ledger()) == sorted(admitted)
    for name in caps:
        paid = [
            entry for entry in queue.ledger() if entry.account == name and entry.cache in ("miss", "bypass")
        ]
        used = int(redis.hget(names.limits + name, "used") or 0)
        assert used == sum(entry.prompt_tokens + entry.completion_tokens for entry in paid)


def test_max_running_does_not_starve_the_accounts_request_for_another_model(scheduler):
    queue = scheduler(a=1, b=1)
    queue.redis.hset(queue.names.routes, mapping={"m": "a", "other": "b"})
    for model in ("m", "m", "m", "other"):
        queue.submit("x", model=model, pool=model, max_running=1)
    assert [job.model for job in queue.serve()] == ["m", "other", "m", "m"]


def test_each_waiter_of_a_shared_job_has_its_own_time_limit(scheduler):
    queue, twin = scheduler(), {"entry": "e", "read": True, "share": True}
    queue.submit("first")
    queue.submit("patient", **twin)
    queue.submit("hasty", max_wait=1, **twin)
    wait_until(lambda: queue.store.run("sweep") or queue.ledger())
    queue.serve()
    ends = {entry.account: entry.code for entry in queue.ledger()}
    assert ends == {"first": "", "patient": "", "hasty": "queue_timeout"}


def test_time_spent_running_does_not_count_as_waiting_after_a_restart(scheduler):
    queue = scheduler()
    queue.submit("x", max_wait=1)
    ((lease, _, _),) = queue.start()
    began = queue.redis.time()
    wait_until(lambda: queue.redis.time()[0] > began[0])
    queue.expire(lease)
    queue.serve()
    assert [entry.status for entry in queue.ledger()] == [200]


def test_revoking_reaches_a_request_that_follows_anothers_job_or_is_still_arriving(scheduler):
    queue, twin = scheduler(), {"entry": "e", "read": True, "share": True}
    queue.submit("first")
    queue.submit("leader", **twin)
    queue.submit("revoked", **twin)
    cancel_account(queue.store, "revoked")
    assert [(entry.account, entry.status) for entry in queue.ledger()] == [("revoked", 401)]
    with pytest.raises(GatewayError, match="revoked"):
        queue.submit("revoked", key="key_gone")


def test_backend_stays_up_while_any_worker_reaches_it(scheduler):
    queue = scheduler()
    report_down(queue.store, "a", "walled-off", "cannot connect")
    queue.submit("x")
    report_down(queue.store, "a", "worker", "cannot connect")
    assert (queue.start(), queue.redis.zcard(queue.names.waiting)) == ([], 1)
    with pytest.raises(GatewayError, match="No engine"):
        queue.submit("x")


def test_only_a_stream_that_nobody_can_join_is_addressed_directly_and_it_never_starts_again(scheduler):
    queue = scheduler(a=3)
    queue.submit("ann", stream=True)
    queue.submit("ann", stream=True, entry="e", read=True, share=True)
    queue.submit("ann")
    own, shared, plain = (lease for lease, _, _ in queue.start())
    with queue.redis.pubsub(ignore_subscribe_messages=False) as inbox:
        inbox.subscribe(queue.names.inbox + WEB)
        inbox.get_message(timeout=10)
        stop, addresses = leases.emit(queue.store, [(lease, None, b"[1]") for lease in (own, shared, plain)])
        assert (stop, addresses) == ([], {own.holder: leases.Address(WEB.encode(), b"req0")})
        leases.emit(queue.store, [(own, addresses[own.holder], b"[2]")])
        leases.emit(queue.store, [(own, addresses[own.holder], b"[%b]" % (b"3" * 300_000))])
        queue.expire(own)
        told = [inbox.get_message(timeout=10)["data"][:14] for _ in range(4)]
    assert [*told[:2], told[2][:6], told[3][:6]] == [b"req0,req1 e[1]", b"req0 e[2]", b"req0 p", b"req0 x"]
    assert queue.start() == []
