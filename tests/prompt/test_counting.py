import pytest
import tiktoken

from llm_server.generation import Call
from llm_server.prompt.counting import Tokenizer
from tests.prompt.conversations import WEATHER, prose, step, user

SAMPLES = [
    prose("English", 9000),
    '{"id": 4711, "tags": ["a", "b"], "ok": true}\n' * 200,
    "def f(x):\n  return x\n" * 300,
]


@pytest.mark.parametrize("text", SAMPLES, ids=["prose", "json", "code"])
def test_estimate_from_bytes_is_near_a_real_vocabularys_count(text, encoding):
    assert Tokenizer().count(text) == pytest.approx(len(encoding.encode_ordinary(text)), rel=0.3)


def test_loaded_tokenizer_counts_with_tiktoken(encoding, monkeypatch):
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    tokenizer, text = Tokenizer(), "你好 <|endoftext|> \x00 😀"
    tokenizer.load()
    assert tokenizer.count(text) == len(encoding.encode_ordinary(text)) != Tokenizer().count(text)


def test_failed_download_leaves_the_estimate(monkeypatch):
    def unreachable(name):
        raise OSError("no route")

    monkeypatch.setattr(tiktoken, "get_encoding", unreachable)
    tokenizer = Tokenizer()
    tokenizer.load()
    assert tokenizer.count(SAMPLES[0]) == Tokenizer().count(SAMPLES[0])


@pytest.mark.parametrize("unit", [SAMPLES[0], "a" * 9000], ids=["prose", "one word"])
def test_huge_text_is_counted_from_samples(unit, encoding):
    tokenizer = Tokenizer(encoding)
    assert tokenizer.count(unit * 1000) == pytest.approx(1000 * tokenizer.count(unit), rel=0.03)


def test_estimate_of_a_call_covers_its_tools_and_calls():
    estimate, messages = Tokenizer().estimate_call, (user("Hi"), *step("s"))
    assert estimate(Call(messages[:1])) < estimate(Call(messages[:2])) < estimate(Call(messages))
    assert estimate(Call(messages)) < estimate(Call(messages, toolset=WEATHER))
    assert estimate(Call(prompt=(1, 2, 3))) == 3
