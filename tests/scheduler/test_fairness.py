"""What is charged in advance, and then given back, gains its account no turn."""

import pytest

from llm_server.scheduler.cancellation import cancel_job
from llm_server.scheduler.failures import CANCELLED
from tests.support.scheduler import Scheduler


@pytest.fixture(params=[1, 4], ids=["one slot", "four slots"])
def flooded(redis_url, request):
    queue = Scheduler(redis_url, a=request.param)
    for _ in range(20):
        queue.submit("flood", output=500)
    yield queue
    queue.store.close()


def next_accounts(queue):
    return [job.account for _, job, _ in queue.start()]


@pytest.mark.slow
def test_slot_of_a_flooders_cancelled_job_goes_to_the_account_that_waits(flooded):
    running = flooded.start()
    for turn in range(5):
        flooded.submit(f"other{turn}")
        lease, _, _ = running.pop(0)
        cancel_job(flooded.store, lease.job)
        flooded.finish(lease, completion=2, failure=CANCELLED)
        ((lease, job, _),) = flooded.start()
        assert job.account == f"other{turn}"
        flooded.finish(lease)
        running += flooded.start()


@pytest.mark.slow
def test_so_does_that_of_a_job_that_no_worker_had_begun(flooded):
    flooded.submit("other")
    cancel_job(flooded.store, "job0")
    assert "other" in next_accounts(flooded)


@pytest.mark.slow
def test_so_does_that_of_a_job_that_was_shorter_than_expected(flooded):
    (lease, _, _), *_ = flooded.start()
    flooded.submit("other")
    flooded.finish(lease, completion=1)
    assert next_accounts(flooded) == ["other"]
