"""What a slot's next scope may reuse. The tokens that an engine evaluates stand for its time."""

from contextlib import contextmanager
from os.path import commonprefix

import pytest
import requests

from tests.support import scripted_llama
from tests.support.gateway import Gateway, backend_of
from tests.support.parts import llama_server
from tests.support.scripted import ScriptedEngine
from tests.support.shallow_model import SEEDED, shallow_gguf
from tests.support.states import cached, read, turns, usage, words

RULES = " ".join(f"Rule {number} is to be kind." for number in range(20))
both_formats = pytest.mark.parametrize("model", ["ruled", "instruct"])


class WithRamCache(ScriptedEngine):
    """Like newer builds, it swaps a pinned slot for an earlier prompt that matches better."""

    def __init__(self, **options):
        def props(engine, http):
            return scripted_llama.props(engine, http) | {"build_info": "b11000-scripted"}

        super().__init__(routes={"/props": props}, **options)
        self.ram, self.has_ram = [], True

    def _take(self, seen, slot, reuse, salt):
        def common(tokens):
            return len(commonprefix([tokens, seen.tokens]))  # noqa: RUF071

        held = self.held[slot]
        if self.has_ram and common(held) < len(held):
            self.ram.append(held)
            candidates = [each for each in self.ram if 4 * common(each) >= len(each)]
            self.held[slot] = max([held, *candidates], key=common)
        return super()._take(seen, slot, reuse, salt)


@contextmanager
def gateway_on(engine, folder, redis_url):
    ruled = {"backends": [backend_of(engine)], "system_prompt": RULES}
    models = {"ruled": ruled, "instruct": ruled | {"prompt_format": "instruct"}}
    with Gateway(folder, redis_url, [engine], models=models) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def plain(tmp_path_factory, redis_url):
    with ScriptedEngine(slots=1) as engine, gateway_on(engine, tmp_path_factory.mktemp("a"), redis_url) as up:
        yield up


@pytest.fixture(scope="module")
def mixing(tmp_path_factory, redis_url):
    with WithRamCache(slots=1) as engine, gateway_on(engine, tmp_path_factory.mktemp("b"), redis_url) as up:
        yield up


def stranger(gateway, messages, model="ruled"):
    return gateway.chat(messages, model=model, key=gateway.new_key(), max_tokens=1)


@both_formats
def test_operators_prompt_is_read_once_for_everyone(plain, model):
    assert usage(plain.post("/v1/completions", {"model": "chat", "prompt": "Other"}))
    before = plain.engine.evaluated
    first, *later = [stranger(plain, turns(words(5), words(5)), model) for _ in range(4)]
    assert cached(first) == 0
    assert all(cached(each) >= plain.engine.count(RULES) for each in later)
    assert plain.engine.evaluated - before == sum(map(read, [first, *later]))


@both_formats
def test_right_guess_costs_what_a_wrong_one_does(plain, model):
    secret, seen = words(60), []
    for guess in (secret, words(60)):
        stranger(plain, secret, model)
        before = plain.engine.evaluated
        seen.append((cached(stranger(plain, guess, model)), plain.engine.evaluated - before))
    assert seen[0] == seen[1]
    assert seen[0][1] > 60


def test_text_that_begins_like_the_operators_does_not_show(plain):
    stranger(plain, turns(RULES[:200] + words(9), "Hi"), "chat")
    assert cached(stranger(plain, "Hi")) == 0


def test_short_opening_and_own_slot_cost_no_extra_request(plain):
    key = plain.new_key()
    usage(plain.chat("Hi", model="ruled", key=key))
    plain.engine.requests.clear()
    assert cached(plain.chat("Again", model="ruled", key=key)) > 100
    assert cached(stranger(plain, "Hi", "chat")) == 0
    assert len(plain.engine.requests) == 2


def test_slot_is_not_reused_if_an_embedding_may_have_entered_it(tmp_path, redis_url):
    def completion(engine, http):
        usage(gateway.post("/v1/embeddings", {"model": "chat", "input": "secret"}, key=gateway.new_key()))
        scripted_llama.completion(engine, http)

    with (
        ScriptedEngine(slots=2, routes={"/completion": completion}) as engine,
        gateway_on(engine, tmp_path, redis_url) as gateway,
    ):
        assert cached(stranger(gateway, "Hi")) == 0
        assert [each.body.get("cache_prompt") for each in engine.requests] == [None, True, False]


def guess_after_own_request(gateway, send, secret, guess):
    """The guesser first takes the slot, so that the engine is then allowed to reuse it."""
    usage(send(secret, gateway.new_key()))
    guesser = gateway.new_key()
    usage(send("Something else", guesser))
    return cached(send(guess, guesser))


@pytest.mark.parametrize("form", ["chat", "ruled", "instruct", "raw", "list"])
def test_ram_cache_gives_nobody_anothers_prompt(mixing, form):
    def send(text, key):
        if form in ("raw", "list"):
            body = {"model": "chat", "prompt": text if form == "raw" else ["One", text]}
            return mixing.post("/v1/completions", body, key=key)
        return mixing.chat(text, model=form, key=key)

    secret = words(300)
    right = guess_after_own_request(mixing, send, secret, secret)
    assert right < 200
    assert right <= guess_after_own_request(mixing, send, words(300), words(300)) + 1
    assert mixing.logs().count("start it with --cache-ram 0") == 1


def test_ram_cache_gives_nothing_beyond_a_start_that_the_guesser_has_sent(mixing):
    system, secret, guesser = words(50), words(300), mixing.new_key()
    stranger(mixing, turns(system, secret), "chat")
    usage(mixing.chat(turns(system, words(300)), key=guesser))
    assert 50 < cached(mixing.chat(turns(system, secret), key=guesser)) < 70


@pytest.mark.parametrize("model", ["chat", "instruct"])
def test_own_conversation_is_still_reused_beside_a_ram_cache(mixing, model):
    key, texts = mixing.new_key(), [words(100)]
    for turn in range(4):
        response = mixing.chat(turns("Be brief.", *texts), model=model, key=key)
        assert not turn or read(response) < 70
        texts += [response.json()["choices"][0]["message"]["content"], words(20)]


def test_new_build_without_a_ram_cache_is_probed_once(tmp_path, redis_url):
    with WithRamCache(slots=1) as engine, gateway_on(engine, tmp_path, redis_url) as gateway:
        engine.has_ram = False
        assert [cached(gateway.chat(f"Hello there {number}")) > 0 for number in range(3)] == [0, 1, 1]
        assert len(engine.requests) == 3 + 3
        assert "--cache-ram" not in gateway.logs()


def test_real_engine_shares_the_operators_prompt_and_nothing_else(tmp_path, redis_url):
    def evaluated():
        lines = requests.get(f"{engine.url}/metrics", timeout=60).text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith("llamacpp:prompt_tokens_t"))

    def send(text, key):
        return gateway.chat(text, key=key, max_tokens=1)

    args = ["--cache-ram", 64, "--metrics", *SEEDED]
    with (
        llama_server(tmp_path, slots=1, model=shallow_gguf(), args=args) as engine,
        gateway_on(engine, tmp_path, redis_url) as gateway,
    ):
        secret, wrong, seen = "red " * 200, "blue " * 200, []
        for guess in (secret, wrong):
            usage(stranger(gateway, secret))
            before = evaluated()
            seen.append((cached(stranger(gateway, guess)), evaluated() - before))
        assert seen[0] == seen[1]
        assert seen[0][0] > 140
        assert 200 < seen[0][1] < 220
        assert guess_after_own_request(gateway, send, "green " * 500, "green " * 500) < 30
