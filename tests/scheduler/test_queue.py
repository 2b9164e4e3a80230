import random
from collections import Counter

import msgspec
import pytest

from llm_server.errors import GatewayError
from llm_server.scheduler import leases, messages
from llm_server.scheduler.backends import report_down
from llm_server.scheduler.cancellation import cancel_account, sweep
from llm_server.scheduler.failures import Failure
from llm_server.scheduler.job import BATCH_PRIORITY, CacheBounds, Job
from llm_server.store.pieces import PIECE_BYTES
from tests.support.parts import wait_until
from tests.support.scheduler import WEB

BROKEN = Failure(502, "engine_error", "It broke.")


class StrictJob(Job, forbid_unknown_fields=True):
    pass


def accounts(served):
    return [job.account for job in served]


@pytest.mark.slow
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


@pytest.mark.slow
def test_idle_time_earns_no_credit(scheduler):
    queue = scheduler()
    queue.submit("sleeper")
    for _ in range(100):
        queue.submit("steady")
    queue.serve(60)
    for _ in range(40):
        queue.submit("sleeper")
    assert 9 <= accounts(queue.serve(20)).count("sleeper") <= 11


@pytest.mark.slow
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
        queue.finish(lease, slot_cache=f"scope 900 system turn{number}")
    queue.submit("x", prefixes="next:1000 turn2:900 system:300")
    ((lease, _, backend),) = queue.start()
    assert (lease.slot, backend) == (running[2][0].slot, running[2][2])
    assert lease.slot_cache.digests == ("system", "turn2")


@pytest.mark.slow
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
        queue.finish(lease, slot_cache="scope 900 long")
    assert order[1:].index("cold") == place


def test_embedding_makes_every_slot_of_its_backend_unknown(scheduler):
    queue = scheduler(a=2)
    queue.submit("x")
    queue.submit("y", embeds=True)
    chat, embedding = queue.start()
    queue.finish(embedding[0])
    queue.finish(chat[0], slot_cache="scope 900 long")
    queue.submit("x", prefixes="long:900")
    assert queue.start()[0][0].slot_cache.scope == ""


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


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_steps_idles_no_slot_and_leaks_nothing(scheduler, seed):
    draw, queue = random.Random(seed), scheduler(a=2, b=1)
    caps, running, admitted = {"u0": 0, "u1": 1, "u2": 2, "u3": 0}, [], []
    redis, names, uploads = queue.redis, queue.names, []
    for _ in range(200):
        step = draw.choices(
            [
                "submit",
                "start",
                "finish",
                "fail",
                "expire",
                "leave",
                "revoke",
                "append",
                "half-upload",
                "pause",
            ],
            [16, 8, 8, 2, 2, 4, 1, 8, 1, 4],
        )[0]
        if step == "submit":
            name = draw.choice(list(caps))
            fields = {"max_running": caps[name], "priority": draw.choice([0, 0, 1]), "max_queue": 12}
            fields |= {
                "unfit": draw.choice(["", "", "a,", "b,"]),
                "per_day": 10**9,
                "embeds": draw.random() < 0.1,
                "stream": draw.random() < 0.3,
                "text": "x" * PIECE_BYTES * (draw.random() < 0.2),
                "max_queued_bytes": 2 * PIECE_BYTES,
            }
            if draw.random() < 0.3:
                fields |= {"choices_step": 1, "choices_end": 6, "choices_left": 6}
            if draw.random() < 0.4:
                fields |= {
                    "entry": f"e{draw.randrange(8)}",
                    "read": True,
                    "share": True,
                    "store": CacheBounds(10**6, 2, 99),
                }
            try:
                queue.submit(name, **fields)
                admitted.append(queue.last.request)
            except GatewayError as error:
                assert error.code == "queue_full" or "max_queued_bytes" in error.message
        elif step == "half-upload":
            uploads.append(queue.begin_upload(draw.choice(list(caps))))
        elif step == "append":
            for lease, _, _ in running:
                leases.append(queue.store, lease, b"[]", b"")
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
            elif step == "pause":
                queue.offer([lease, *(each for each, _, _ in running)])
                queue.pause(lease, written=5, choices_left=1)
            elif step == "fail":
                queue.finish(lease, prompt=0, completion=0, failure=BROKEN, fault="backend")
            else:
                queue.finish(lease)

        for key, states in ((names.waiting, ["waiting", "paused"]), (names.leases, ["leased", "running"])):
            for job in redis.zrange(key, 0, -1):
                stored, token = redis.hmget(names.job + job.decode(), "job", "holder")
                state = msgspec.json.decode(stored, type=StrictJob, strict=False).state
                assert state in states and (state == "running") == bool(token)
        jobs = [job.decode() for key in (names.waiting, names.leases) for job in redis.zrange(key, 0, -1)]
        held = [queue.jobs[root] for root in {job.partition("-")[0] for job in jobs}] + uploads
        assert sum(map(int, redis.hvals(names.queued_bytes))) == sum(job.bytes for job in held)
        logs = {key.decode().removeprefix(names.event_log) for key in redis.keys(names.event_log + "*")}
        assert {
            name.decode() for key in (names.cache_logs, names.log_readers + WEB) for name in redis.hvals(key)
        } <= logs
        leased = Counter(
            queue.jobs[job.decode().partition("-")[0]].account for job in redis.zrange(names.leases, 0, -1)
        )
        assert all(leased[name] <= cap for name, cap in caps.items() if cap)
        for backend, slots in queue.slots.items():
            free = redis.zcard(names.free + backend)
            assert free + redis.hlen(names.busy + backend) == slots
            failing = int(redis.hget(names.backend + backend, "strikes") or 0) >= 3  # and so kept idle
            for line in redis.zrange(names.queues, 0, -1) if free and not failing else []:
                if f"{backend}," not in line.decode().split("|")[3]:
                    for name in redis.zrange(names.queue + line.decode(), 0, -1):
                        assert 0 < caps[name.decode()] == leased[name.decode()], "a slot idles"

    for lease, _, _ in running:
        queue.finish(lease)
    queue.serve()
    queue.lose_web()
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
    wait_until(lambda: sweep(queue.store) or queue.ledger())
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


def test_only_a_stream_that_nobody_can_join_is_addressed_directly_and_a_lost_lease_silences_it(scheduler):
    queue = scheduler(a=3)
    queue.submit("ann", stream=True)
    queue.submit("ann", stream=True, entry="e", read=True, share=True)
    queue.submit("ann")
    own, shared, plain = (lease for lease, _, _ in queue.start())
    with queue.redis.pubsub(ignore_subscribe_messages=False) as inbox:
        inbox.subscribe(queue.names.inbox + WEB)
        inbox.get_message(timeout=10)
        stop, addresses = leases.emit(
            queue.store, [(lease, None, b"[1]", b"") for lease in (own, shared, plain)]
        )
        assert (stop, addresses) == ([], {own.fencing_token: leases.Address(WEB, "req0")})
        leases.emit(queue.store, [(own, addresses[own.fencing_token], b"[2]", b"")])
        leases.emit(queue.store, [(own, addresses[own.fencing_token], b"[%b]" % (b"3" * 300_000), b"")])
        queue.expire(own)
        stop, _ = leases.emit(queue.store, [(own, addresses[own.fencing_token], b"[4]", b"")])
        ((again, _, _),) = queue.start()
        leases.emit(queue.store, [(again, None, b"[5]", b"")])
        told = [list(messages.unpack(inbox.get_message(timeout=10)["data"])) for _ in range(5)]
    ((request, stored),) = told.pop(2)
    assert (request, stored[:1]) == ("req0", b"p")
    assert told == [[("req0", b"e[1]"), ("req1", b"e[1]")], [("req0", b"e[2]")], [], [("req0", b"e[5]")]]
    assert stop == [own.fencing_token]


def test_lost_lease_voids_only_its_own_part_of_a_bundle(scheduler):
    queue = scheduler(a=3)
    for _ in range(3):
        queue.submit("ann", stream=True)
    running = [lease for lease, _, _ in queue.start()]
    _, addresses = leases.emit(queue.store, [(lease, None, b"[]", b"") for lease in running])
    queue.expire(running[1])
    with queue.redis.pubsub() as inbox:
        inbox.subscribe(queue.names.inbox + WEB)
        inbox.get_message(timeout=10)
        batches = [(each, addresses[each.fencing_token], b"[%d]" % n, b"") for n, each in enumerate(running)]
        stop, _ = leases.emit(queue.store, batches)
        told = list(messages.unpack(inbox.get_message(timeout=10)["data"]))
    assert (told, stop) == ([("req0", b"e[0]"), ("req2", b"e[2]")], [running[1].fencing_token])


@pytest.mark.parametrize("state", ["waiting", "leased", "running"])
def test_job_whose_hash_is_lost_fails_alone_and_gives_everything_back(scheduler, state):
    queue = scheduler()
    queue.submit("lost", max_running=1, per_day=100, stream=True)
    running = queue.start() if state == "running" else []
    if state == "waiting":
        queue.submit("lost", max_running=1, per_day=100)
    lost = queue.last
    queue.submit("other")
    queue.redis.delete(queue.names.job + lost.id)
    for lease, _, _ in running:
        queue.finish(lease)
        queue.expire(lease)
    for _ in range(2):
        queue.serve()
        sweep(queue.store)
    assert [(entry.request, entry.code) for entry in queue.ledger() if entry.code] == [
        (lost.request, "job_lost")
    ]
    assert "other" in [entry.account for entry in queue.ledger()]
    assert queue.leftovers() == []


@pytest.mark.slow
def test_models_on_the_same_backends_share_one_queue_in_order_of_arrival(scheduler):
    queue, models = scheduler(), [f"m{number}" for number in range(20, 0, -1)]
    queue.redis.hset(queue.names.routes, mapping=dict.fromkeys(models, "a"))
    for model in models:
        queue.submit("x", model=model)
    assert queue.redis.zcard(queue.names.queues) == 1
    assert [job.model for job in queue.serve()] == models


def test_estimated_wait_grows_as_the_running_job_overruns(scheduler):
    queue = scheduler()
    queue.submit("flood")
    queue.serve()
    queue.submit("flood")
    before = queue.submit("early").wait_ms
    queue.redis.zincrby(queue.names.expected_ends + "m", -20_000, "job1")
    assert before < 5000 < 15_000 < queue.submit("late").wait_ms
