import pytest
import requests

from llm_server.config import CacheConfig, ModelConfig
from llm_server.generation import EngineInfo, Infill, Request
from llm_server.prompt.counting import Tokenizer
from llm_server.prompt.escaping import BREAK
from llm_server.prompt.infill import FAMILIES
from llm_server.prompt.prepare import prepare
from tests.support.gateway import Gateway, sse_data, streamed_text
from tests.support.parts import llama_server

PREFIX, SUFFIX = "def add(a, b):\n    ", "\n\nprint(add(1, 2))"
GREEDY = {"temperature": 0, "max_tokens": 8}
DECLARED = {"pre": "<filename>", "suf": "<gh_stars>", "mid": "<issue_start>"}  # spare tokens of the starter


def prepared(gap, middle="", **engine):
    info = EngineInfo("any", 1, 512, "one", **engine)
    request = Request("chat", prompts=(middle,), infill=gap)
    return prepare(
        request, ModelConfig(), CacheConfig(), [info], max_output=None, count=None, tokenizer=Tokenizer()
    )


def test_each_family_of_tokens_is_written_in_its_own_order():
    prompts = [prepared(Infill("a", "c"), "b", control_tokens=each).work.calls[0].prompt for each in FAMILIES]
    assert prompts == [
        "<|fim_prefix|>ab<|fim_suffix|>c<|fim_middle|>",
        "<fim_prefix>ab<fim_suffix>c<fim_middle>",
        "<｜fim▁begin｜>ab<｜fim▁hole｜>c<｜fim▁end｜>",
        "[SUFFIX]c[PREFIX]ab",
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_text_can_add_a_token_even_in_two_halves(family):
    tokens = "".join(family)
    gap = Infill(tokens + family[0][:4], tokens, ((tokens, tokens),))
    prompt = prepared(gap, family[0][4:] + tokens, control_tokens=family).work.calls[0].prompt
    assert {prompt.count(token) for token in family if token} == {1}
    call = prepared(gap, tokens, infills=True).work.calls[0]
    assert not any(token in text for token in family if token for text in (*call.infill.texts, call.prompt))


def test_the_oldest_files_are_dropped_until_the_rest_fit():
    files = tuple([(f"{number}.py", "word " * 100) for number in range(10)])
    kept = prepared(Infill("a", "b", files), infills=True).work.calls[0].infill.files
    assert kept == files[-3:]  # of about 130 tokens each, in 512 less the reply's 64 and a margin


def test_a_model_without_the_tokens_says_so_on_every_route(gateway):
    for path in ("/v1/completions", "/v1/fim/completions", "/infill", "/api/generate"):
        response = gateway.post(path, {"prompt": "a", "suffix": "b"})
        assert (response.status_code, "has no fill-in-the-middle tokens" in response.text) == (400, True)
    assert not gateway.engine.requests


def test_the_operator_can_name_the_tokens_and_quoted_ones_come_back_whole(start_gateway):
    gateway = start_gateway({"kind": "vllm"}, models={"chat": {"control_tokens": list(FAMILIES[1])}})
    gateway.engine.reply = f"x = '<{BREAK}fim_middle>'"
    body = {"prompt": "# <fim_middle>\n", "suffix": "b"}
    assert gateway.post("/v1/completions", body).json()["choices"][0]["text"] == "x = '<fim_middle>'"
    assert (
        gateway.engine.requests[0].prompt == f"<fim_prefix># <{BREAK}fim_middle>\n<fim_suffix>b<fim_middle>"
    )
    assert "insert" in gateway.post("/api/show", {"model": "chat"}).json()["capabilities"]
    for fields in ({"prompt": ["a", "b"]}, {"prompt": [1]}, {"echo": True}):
        assert gateway.post("/v1/completions", body | fields).json()["error"]["param"] == "suffix"


def test_a_middle_that_breaks_off_goes_on_between_the_same_texts(start_gateway):
    gateway = start_gateway({"infills": True}, {"infills": True})
    faults, words = ["cut"], ["one", " two", " three"]
    for engine in gateway.engines:
        engine.faults, engine.fault_after = faults, 2
        engine.reply = lambda seen: words[len(seen.body["prompt"].split()) :]
        engine.hold(after=2)
    body = {"input_prefix": "a", "input_suffix": "b", "stream": True}
    events = sse_data(gateway.post("/infill", body, stream=True))
    text = ""
    for event in events:
        text += event["content"]
        for engine in gateway.engines if text == "one two" else ():
            engine.release()
    assert (text, event["stop"], event["tokens_predicted"]) == ("one two three", True, 3)
    bodies = [seen.body for engine in gateway.engines for seen in engine.requests]
    sent = sorted((each["prompt"], each["input_prefix"], each["input_suffix"]) for each in bodies)
    assert sent == [("", "a", "b"), ("one two", "a", "b")]


@pytest.fixture(scope="module")
def coder(tmp_path_factory, redis_url):
    """The starter model, declared to have the tokens. It was not trained on them, so its middles are poor."""
    folder = tmp_path_factory.mktemp("coder")
    ids = {"pre": 6, "suf": 7, "mid": 8}
    args = [f"tokenizer.ggml.fim_{name}_token_id=int:{id}" for name, id in ids.items()]
    with (
        llama_server(folder, slots=1, args=["--override-kv", ",".join(args)]) as engine,
        Gateway(folder, redis_url, [engine]) as gateway,
    ):
        yield gateway


@pytest.mark.slow
def test_every_route_gives_the_real_engines_own_middle(coder):
    gap = {"input_prefix": PREFIX, "input_suffix": SUFFIX} | GREEDY
    for _ in range(2):  # the second is from a warm slot, as the gateway's will be
        direct = requests.post(f"{coder.engine.url}/infill", json=gap, timeout=60).json()
    assert direct["prompt"].endswith("{pre}{}{suf}{}{mid}".format(PREFIX, SUFFIX, **DECLARED))
    fields = ("content", "stop_type", "tokens_evaluated", "tokens_predicted")
    ours = coder.post("/infill", gap).json()
    assert [ours[name] for name in fields] == [direct[name] for name in fields]
    body = {"prompt": PREFIX, "suffix": SUFFIX} | GREEDY
    options = {"temperature": 0, "num_predict": 8}
    assert (
        {
            coder.post("/v1/completions", body).json()["choices"][0]["text"],
            coder.post("/v1/fim/completions", body).json()["choices"][0]["message"]["content"],
            streamed_text(sse_data(coder.post("/v1/fim/completions", body | {"stream": True}, stream=True))),
            coder.post("/api/generate", body | {"stream": False, "options": options}).json()["response"],
        }
        == {direct["content"]}
        != {""}
    )


@pytest.mark.slow
@pytest.mark.parametrize("field", ["input_prefix", "input_suffix", "prompt"])
def test_the_real_engine_reads_a_token_in_any_text_as_text(coder, field):
    def read(text):
        return coder.post("/infill", {field: text, "n_predict": 0}).json()["tokens_evaluated"]

    assert read(DECLARED["mid"]) > read("a") + 2
