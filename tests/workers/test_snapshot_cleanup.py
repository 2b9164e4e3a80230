import json

import pytest

from llm_server.cache.snapshots import clear_snapshots, saved_sizes
from llm_server.scheduler.loans import borrow_idle_slot
from tests.support.parts import wait_until
from tests.support.states import actions, cached, displace, files, saving_gateway, turns, usage, words


def use(gateway, system):
    return gateway.chat(turns(system, "Go"), prompt_cache_key="agent")


def holding_text(engine):
    return [file for file in files(engine) if file.stat().st_size > 20]


def test_folder_is_held_to_its_files_bytes_and_age(tmp_path, redis_url):
    with saving_gateway(tmp_path, redis_url, prompt_cache={"max_files": 2, "max_bytes": 12_000}) as gateway:
        first, second, third = words(300), words(300), words(300)
        for system in (first, second, first, third):
            usage(use(gateway, system))
        assert len(files(gateway.engine)) == 2
        assert cached(use(gateway, first)) > 300
        assert cached(use(gateway, second)) < 10

        usage(use(gateway, words(900)))
        [large] = files(gateway.engine)
        assert 9000 < large.stat().st_size <= 12_000
        usage(use(gateway, words(1500)))
        assert files(gateway.engine) == [large]

        gateway.reload(prompt_cache={"ttl_seconds": 0.1})
        wait_until(lambda: not large.exists())
        assert saved_sizes(gateway.store).prompts == 0


@pytest.fixture(scope="module")
def started(tmp_path_factory, redis_url):
    folder = tmp_path_factory.mktemp("remote")
    with saving_gateway(folder, redis_url, reachable=False, prompt_cache={"max_files": 2}) as gateway:
        yield gateway


@pytest.fixture
def remote(started):
    started.key = started.new_key()
    yield started
    started.wait_idle()


def test_folder_out_of_reach_has_a_fixed_set_of_names(remote):
    for _ in range(5):
        usage(use(remote, system := words(300)))
    displace(remote)
    assert cached(use(remote, system)) > 300
    assert len(set(actions(remote.engine, "save"))) == len(files(remote.engine)) == 2


@pytest.mark.parametrize("content", ["cut", json.dumps([1, [7] * 50])], ids=["cut", "foreign"])
def test_file_out_of_reach_that_is_not_as_saved_costs_only_a_recompute(remote, content):
    usage(use(remote, system := words(300)))
    (remote.engine.state_dir / actions(remote.engine, "save")[-1]).write_text(content)
    displace(remote)
    assert cached(use(remote, system)) == 0
    assert remote.engine.requests[-2].body["cache_prompt"] is False
    displace(remote)
    assert cached(use(remote, system)) > 300


def test_clearing_overwrites_files_out_of_reach(remote):
    usage(use(remote, system := words(300)))
    assert holding_text(remote.engine)
    clear_snapshots(remote.store)
    wait_until(lambda: not holding_text(remote.engine))
    assert cached(use(remote, system)) == 0


def test_slot_borrowed_by_a_worker_that_died_comes_back(remote):
    [backend] = remote.config.backends.values()
    remote.wait_idle()
    loan = borrow_idle_slot(remote.store, backend.id, 0.2)
    assert loan.__enter__() == 0
    assert remote.chat("Hi").ok
    loan.__exit__(None, None, None)


def test_state_dir_that_is_not_the_engines_falls_back_to_fixed_names(tmp_path, redis_url):
    with saving_gateway(tmp_path, redis_url, reachable=str(tmp_path)) as gateway:
        usage(use(gateway, system := words(300)))
        assert "does not save to its state_dir" in gateway.logs()
        wait_until(lambda: not holding_text(gateway.engine))
        usage(use(gateway, system))
        displace(gateway)
        assert cached(use(gateway, system)) > 300
