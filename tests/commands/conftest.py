import pytest

from tests.support.scripted import ScriptedEngine


@pytest.fixture
def engine():
    with ScriptedEngine(reply="one", slots=4) as engine:
        yield engine
