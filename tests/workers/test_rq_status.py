"""RQ's own command and classes, against running gateways."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rq import Queue, Worker

from tests.support.parts import redis_server, wait_until
from tests.support.scripted import ScriptedEngine


@pytest.fixture
def url(tmp_path):
    """A Redis that holds no other test's workers."""
    with redis_server(tmp_path / "redis") as server:
        yield server.url


def rq(url, *words):
    command = [Path(sys.executable).with_name("rq"), *words, "-u", url]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def workers(gateway):
    return Worker.all(gateway.store.redis)


def queue_name(gateway):
    return f"llm-server:{gateway.config.server.redis_prefix}{next(iter(gateway.config.backends))}"


@pytest.mark.parametrize("prefix", ["llm:", ""])
def test_rq_shows_states_and_counts_and_cannot_harm_a_job(start_gateway, url, prefix):
    gateway = start_gateway({"slots": 2}, redis=url, server={"redis_prefix": prefix})
    redis, name = gateway.store.redis, queue_name(gateway)
    gateway.engine.hold()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.chat, "A private question")
        wait_until(lambda: sorted(each.get_state() for each in workers(gateway)) == ["busy", "idle"])
        shown = rq(url, "info")
        assert "0, 1 executing, 0 finished, 0 failed" in shown
        assert f"busy {name}" in shown and f"idle {name}" in shown and "2 workers, 1 queues" in shown
        [job] = filter(None, [each.get_current_job() for each in workers(gateway)])
        assert redis.exists(gateway.store.names.job + job.id.removeprefix("llm-"))
        assert (job.description, job.origin, job.get_status()) == ("workers.jobs.generate", name, "started")
        assert b"private" not in job.data + b"".join(redis.hvals(job.key))
        rq(url, "empty", "--all")
        job.delete()
        gateway.engine.release()
        assert reply.result().status_code == 200

    gateway.engine.fault = "500"
    assert gateway.chat("Another").status_code >= 400
    queue = Queue(name, redis)
    wait_until(lambda: queue.failed_job_registry.count)
    wait_until(lambda: any(each.failed_job_count for each in workers(gateway)))
    assert f"queue {name} 0, 0 executing, 1 finished, 1 failed" in rq(url, "info", "--raw")
    assert sum(each.successful_job_count for each in workers(gateway)) == 1
    assert sum(each.failed_job_count for each in workers(gateway)) == 1
    assert [each.get_current_job_id() for each in workers(gateway)] == [None, None]


def test_queue_counts_the_jobs_that_no_worker_has_taken(start_gateway, url):
    gateway = start_gateway(redis=url)
    real = gateway.store.names.rq_queue + next(iter(gateway.config.backends))
    gateway.engine.hold()
    with ThreadPoolExecutor() as pool:
        slots = len(wait_until(lambda: workers(gateway)))
        replies = [pool.submit(gateway.chat, f"Question {number}") for number in range(slots)]
        wait_until(lambda: {each.get_state() for each in workers(gateway)} == {"busy"})
        gateway.store.redis.rpush(real, "untaken")
        queue = Queue(queue_name(gateway), gateway.store.redis)
        assert [job.id for job in wait_until(lambda: queue.jobs)] == ["llm-untaken"]
        rq(url, "empty", "--all")
        assert gateway.store.redis.lpop(real) == b"untaken"
        gateway.engine.release()
        assert {reply.result().status_code for reply in replies} == {200}


def test_gateways_are_listed_apart_until_drained_or_killed(start_gateway, url):
    with ScriptedEngine(slots=1) as engine:
        kept, drained, killed = (start_gateway(engine, redis=url) for _ in range(3))

        def listed():
            queues = sorted(queue.name for queue in Queue.all(kept.store.redis))
            # RQ gives a worker no queues if its key expires while RQ is reading it.
            return queues, sorted(",".join(each.queue_names()) for each in workers(kept))

        def only(*gateways):
            return (sorted(map(queue_name, gateways)),) * 2

        wait_until(lambda: listed() == only(kept, drained, killed))
        drained.workers[0].stop()
        assert listed() == only(kept, killed)
        killed.workers[0].kill()
        wait_until(lambda: listed() == only(kept))
        assert "1 workers, 1 queues" in rq(url, "info")
