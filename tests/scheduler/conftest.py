import pytest

from tests.support.scheduler import Scheduler


@pytest.fixture
def scheduler(redis_url):
    made = []

    def make(**slots):
        made.append(Scheduler(redis_url, **slots or {"a": 1}))
        return made[-1]

    yield make
    for each in made:
        each.store.close()
