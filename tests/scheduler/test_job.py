import pytest

from llm_server.scheduler.activity import find_job
from llm_server.scheduler.job import CacheBounds


@pytest.mark.parametrize("huge", [10**15, 2**63 - 1])
def test_job_can_be_read_back_with_limits_that_are_set_too_high_to_matter(scheduler, huge):
    queue = scheduler()
    limits = dict.fromkeys(["slack", "per_minute", "per_day", "max_running"], huge)
    admitted = queue.submit("ann", store=CacheBounds(1000, huge, huge), **limits)
    assert find_job(queue.store, admitted.job).account == "ann"
