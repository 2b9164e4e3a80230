import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_server.accounts.purge import purge
from llm_server.cache.snapshots import clear_snapshots, saved_sizes
from llm_server.scheduler.cancellation import cancel_account
from llm_server.usage.aggregation import aggregate
from llm_server.usage.recent import recent_requests
from tests.support import scripted_llama
from tests.support.parts import wait_until
from tests.support.scripted import Options
from tests.support.states import (
    actions,
    cached,
    displace,
    files,
    read,
    restart,
    saving_gateway,
    turns,
    usage,
    words,
)
from workers.save_policy import UNPROVEN_SAVES

TOOLS = [{"type": "function", "function": {"name": "look", "description": words(100), "parameters": {}}}]
both_formats = pytest.mark.parametrize("model", ["chat", "instruct"])


@pytest.fixture(scope="module")
def started(tmp_path_factory, redis_url):
    with saving_gateway(tmp_path_factory.mktemp("saving"), redis_url, workers=2) as gateway:
        yield gateway


@pytest.fixture
def saving(started):
    clear_snapshots(started.store)
    names, redis = started.store.names, started.store.redis
    for key in redis.keys(names.snapshot_timings + "*") + redis.keys(names.snapshot_lock + "unproven:*"):
        redis.delete(key)
    started.account = f"user-{words(1)}{words(1)}"
    started.key = started.new_key(started.account)
    started.engine.actions.clear()
    yield started
    started.engine.restores_help, started.engine.reply = True, Options.reply
    started.wait_idle()


@pytest.fixture
def slot_hook(monkeypatch, started):
    """slot_hook(action, function) calls the function before the engine next does that to a slot."""
    hooks = {}

    def route(engine, http):
        hooks.pop(http.query.get("action"), lambda: None)()
        return scripted_llama.slot_action(engine, http)

    monkeypatch.setitem(scripted_llama.ROUTES, "/slots/", route)  # for engines that start later
    monkeypatch.setitem(started.engine._server.routes, "/slots/", route)
    return hooks.__setitem__


def warm(gateway, system, **fields):
    return usage(gateway.chat(turns(system, "Ready?"), prompt_cache_key="agent", max_tokens=1, **fields))


@both_formats
def test_prefix_is_read_once_saved_by_itself_when_it_comes_back_and_restored_after_a_restart(saving, model):
    system, engine = words(400), saving.engine
    assert cached(saving.chat(turns(system, "One"), model=model, tools=TOOLS, tool_choice="none")) == 0
    displace(saving)
    before = engine.evaluated
    second = saving.chat(turns(system, "Two"), model=model, tools=TOOLS, tool_choice="none")
    assert engine.evaluated - before == read(second) < 20
    restart(saving)
    assert read(saving.chat(turns(system, "Three"), model=model, tools=TOOLS, tool_choice="none")) < 20
    assert actions(engine, "restore") == actions(engine, "save")
    assert len(files(engine)) == 2


def test_prompts_that_never_come_back_stop_being_saved_until_one_does(saving):
    for _ in range(UNPROVEN_SAVES + 3):
        usage(saving.chat(last := words(300)))
    assert len(actions(saving.engine, "save")) == UNPROVEN_SAVES
    usage(saving.chat(turns("", last, "Yes.", "And?")[1:]))
    usage(saving.chat(words(300)))
    assert len(actions(saving.engine, "save")) == UNPROVEN_SAVES + 2


def test_prompt_seen_once_displaces_no_state_that_is_in_use(tmp_path, redis_url):
    with saving_gateway(tmp_path, redis_url, prompt_cache={"max_files": 2}) as gateway:
        warm(gateway, words(300))
        [in_use] = files(gateway.engine)
        for _ in range(3):
            usage(gateway.chat(last := words(300)))
        assert in_use in files(gateway.engine)
        displace(gateway)
        assert cached(gateway.chat(last)) > 300
        both_used = files(gateway.engine)
        usage(gateway.chat(words(300)))
        assert files(gateway.engine) == both_used


def test_restart_that_no_worker_has_noticed_is_followed_by_a_restore(saving):
    warm(saving, system := words(400))
    saving.engine.held[0] = []
    saving.engine.starts += 1
    assert cached(saving.chat(turns(system, "Go"))) > 400


def test_prompt_cache_key_saves_the_system_prompt_and_tools_on_first_use(saving):
    saving.engine.reply = '{"cut short'
    warm(saving, system := words(200), tools=TOOLS)
    displace(saving)
    assert read(saving.chat(turns(system, "Go"), tools=TOOLS, max_tokens=1)) < 15


def test_slot_that_holds_the_prefix_is_not_restored_into(saving):
    warm(saving, system := words(400))
    assert cached(saving.chat(turns(system, "Go"))) > 400
    assert actions(saving.engine, "restore") == []


@both_formats
def test_conversations_that_share_a_slot_each_read_only_their_new_turn(saving, model):
    chats = [[words(300), "Hello", words(50)] for _ in range(2)]
    for turn in range(7):
        for chat in chats:
            response = saving.chat(turns("Be brief.", *chat), model=model)
            assert turn == 0 or read(response) < 80
            chat += [response.json()["choices"][0]["message"]["content"], words(50)]
    assert len(files(saving.engine)) == 2


def test_raw_prompts_with_a_common_start_leave_one_state(saving):
    start = words(600)
    for number in range(4):
        displace(saving)
        response = saving.post("/v1/completions", {"model": "chat", "prompt": f"{start} {words(40)}"})
        assert (cached(response) >= 600) == (number >= 1)
    assert len(files(saving.engine)) == 1


def test_short_prompts_cost_nothing(saving):
    keys = saving.store.names.seen_prefixes + "*"
    seen = [saving.store.redis.zcard(key) for key in saving.store.redis.keys(keys)]
    saving.engine.requests.clear()
    for _ in range(3):
        warm(saving, "Be brief.")
    assert (len(saving.engine.requests), saving.engine.actions) == (3, [])
    assert [saving.store.redis.zcard(key) for key in saving.store.redis.keys(keys)] == seen


def test_nothing_is_restored_for_another_account_or_user(saving):
    warm(saving, system := words(400))
    assert cached(saving.chat(turns(system, "Go"), key=saving.new_key())) == 0
    assert cached(saving.chat(turns(system, "Go"), user="ann")) == 0
    assert actions(saving.engine, "restore") == []


@pytest.mark.parametrize("harm", ["missing", "cut", "overwritten"])
def test_harmed_file_never_reaches_the_engine_and_is_made_again(saving, harm):
    warm(saving, system := words(400))
    [file] = files(saving.engine)
    data = file.read_bytes()
    file.unlink()
    if harm != "missing":
        file.write_bytes(
            data[:-9] if harm == "cut" else data[:-3] + (b"7]]" if data[-3:] != b"7]]" else b"8]]")
        )
    displace(saving)
    assert cached(saving.chat(turns(system, "Go"))) == 0
    assert actions(saving.engine, "restore") == []
    displace(saving)
    assert cached(saving.chat(turns(system, "Again"))) > 400
    assert len(files(saving.engine)) == 1


def test_state_is_not_restored_into_other_weights(saving):
    warm(saving, system := words(400))
    displace(saving)
    saving.engine.weights = words(2)
    assert cached(saving.chat(turns(system, "Go"))) == 0
    assert actions(saving.engine, "restore") == []


def test_restore_that_reuses_nothing_is_no_hit_and_restoring_stops(saving):
    def reuses():
        aggregate(saving.store)
        return [entry.reuse for entry in recent_requests(saving.store) if entry.account == saving.account]

    warm(saving, system := words(400))
    displace(saving)
    usage(saving.chat(turns(system, "Helps")))
    wait_until(lambda: len(reuses()) == 2)
    assert reuses().count("saved") == 1
    saving.engine.restores_help = False
    for number in range(10):
        displace(saving)
        assert cached(saving.chat(turns(system, f"Go {number}"))) == 0
    assert len(actions(saving.engine, "restore")) == 1 + 3
    wait_until(lambda: len(reuses()) == 12)
    assert reuses().count("saved") == 1


def test_slot_that_another_text_took_is_not_kept(saving, slot_hook):
    slot_hook("save", lambda: saving.engine.held[0].__setitem__(slice(None), [7] * 50))
    warm(saving, words(400))
    assert len(actions(saving.engine, "save")) == 1
    assert files(saving.engine) == []


def test_state_saved_while_an_embedding_ran_is_not_kept(tmp_path, redis_url, slot_hook):
    with saving_gateway(tmp_path, redis_url, engine={"slots": 2}) as gateway:
        body = {"model": "chat", "input": "secret"}
        slot_hook("save", lambda: usage(gateway.post("/v1/embeddings", body, key=gateway.new_key())))
        warm(gateway, words(400))
        assert len(actions(gateway.engine, "save")) == 1
        assert files(gateway.engine) == []
        assert gateway.engine.requests[-1].body["cache_prompt"] is False


def test_job_cancelled_while_saving_leaves_nothing_to_restore(saving, slot_hook):
    written = threading.Event()

    def cancel():
        cancel_account(saving.store, saving.account)
        saving.wait_idle()
        written.set()

    slot_hook("save", cancel)
    messages = turns(words(400), "Go")
    assert saving.chat(messages, prompt_cache_key="agent").status_code == 401
    assert written.wait(20)
    [late] = wait_until(lambda: files(saving.engine))
    assert saved_sizes(saving.store).prompts == 0
    displace(saving)
    assert cached(saving.chat(messages)) == 0
    assert actions(saving.engine, "restore") == []
    wait_until(lambda: not late.exists())


def test_clearing_during_a_save_is_not_undone_by_it(saving, slot_hook):
    slot_hook("save", lambda: clear_snapshots(saving.store, saving.account))
    warm(saving, words(400))
    assert files(saving.engine) == []


def test_purging_an_account_erases_its_states_only(saving):
    warm(saving, words(400), key=saving.new_key())
    others = files(saving.engine)
    warm(saving, words(400))
    sizes = saved_sizes(saving.store)
    assert (sizes.prompts, sizes.prompt_bytes) == (
        2,
        sum(file.stat().st_size for file in files(saving.engine)),
    )
    purge(saving.store, saving.config, saving.account)
    assert files(saving.engine) == others


def test_workers_that_meet_one_prefix_at_once_save_it_once_and_a_new_gateway_finds_it(tmp_path, redis_url):
    with saving_gateway(tmp_path, redis_url, engine={"slots": 4, "pace": 0.02}, workers=2) as gateway:
        system = words(400)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: warm(gateway, system), range(4)))
        assert len(actions(gateway.engine, "save")) == 1
        [kept] = files(gateway.engine)
        orphan = kept.with_name(kept.name[:13] + "0-0.state")
        foreign = [kept.with_name(name) for name in ("notes.txt", "llm-00000000-0-0.state")]
        for file in (orphan, *foreign):
            file.write_text("x")
        for part in gateway.workers:
            part.stop()
        gateway.engine.stop()
        gateway.engine.start()
        gateway.workers[0].start()
        wait_until(lambda: not orphan.exists())
        assert all(file.exists() for file in foreign)
        gateway.wait_ready()
        assert cached(gateway.chat(turns(system, "Go"))) > 400


def test_real_engine_restores_after_a_restart_and_survives_a_damaged_file(real_gateway):
    gateway, engine = real_gateway, real_gateway.engine
    system = " ".join(f"Rule {number}: answer briefly and kindly." for number in range(32))
    fields = {
        "max_tokens": 6,
        "temperature": 0,
        "key": gateway.new_key(),
        "headers": {"cache-control": "no-store"},
    }

    def ask():
        response = gateway.chat(turns(system, "Name a colour."), **fields)
        return read(response), response.json()["choices"][0]["message"]["content"]

    before = set(files(engine))
    warm(gateway, system, key=fields["key"])
    [file] = set(files(engine)) - before
    _, answer = ask()
    restart(gateway)
    tokens, restored_answer = ask()
    assert tokens < 16
    assert restored_answer == answer
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(b"\x7f" * 100_000)
    restart(gateway)
    assert ask()[0] > 250
    assert not file.exists()


def test_save_that_hangs_does_not_fail_the_reply(tmp_path, redis_url, slot_hook):
    answered = threading.Event()
    with saving_gateway(tmp_path, redis_url, limits={"max_generation_seconds": 2}) as gateway:
        slot_hook("save", lambda: answered.wait(30))
        response = gateway.chat(turns(words(400), "Hi", "Hello", "More"))
        answered.set()
        assert response.status_code == 200, response.text
        assert saved_sizes(gateway.store).prompts == 0
