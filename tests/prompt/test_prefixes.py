import pytest

from llm_server.generation import Call, Image, Message, Work
from llm_server.prompt.prefixes import prefixes
from tests.prompt.conversations import WEATHER, assistant, chat, engine, prepared, prose, step, system, user

FORMATS = pytest.mark.parametrize("prompt_format", ["chat_template", "instruct"])


def work_of(messages, prompt_format="auto", **fields):
    engines = [engine(10**6, has_tools=True)]
    return prepared(messages, engines=engines, model={"prompt_format": prompt_format}, **fields).work


def digests(work, seed="ann"):
    return [prefix.digest for prefix in prefixes(work, seed)]


def raw(prompt):
    return Work((Call(prompt=prompt),))


@FORMATS
def test_next_turn_or_step_shares_the_whole_of_the_previous_prompt(prompt_format):
    messages = chat(1)
    for turn in range(40):
        before = digests(work_of(messages, prompt_format))
        messages += step(f"s{turn}", calls=9) if turn % 3 else [assistant("Yes."), user(f"And {turn}?")]
        after = digests(work_of(messages, prompt_format))
        assert before[-1] in after
        assert len(set(after)) == len(after) <= 12


@FORMATS
def test_conversations_share_their_system_text_and_nothing_else(prompt_format):
    one = digests(work_of(chat(20), prompt_format))
    other = digests(work_of([chat(1)[0], user("Another matter")], prompt_format))
    assert set(one) & set(other) == {one[0]} == {other[0]}


def test_scope_and_tools_are_part_of_every_digest():
    plain = set(digests(work_of(chat(3))))
    assert plain.isdisjoint(digests(work_of(chat(3)), "bob"))
    assert plain.isdisjoint(digests(work_of(chat(3), toolset=WEATHER)))


def test_length_builds_the_prefix_alone():
    work = work_of(chat(30))
    found, messages = prefixes(work, "ann"), work.calls[0].messages
    assert (found[0].length, found[-1].length) == (1, len(messages))
    for prefix in found:
        assert prefixes(Work((Call(messages[: prefix.length]),)), "ann")[-1] == prefix


def test_instruct_is_cut_where_turns_start():
    work = work_of([system("A\n\n### USER: no"), user("B"), assistant("C"), user("D")], "instruct")
    prompt = work.calls[0].prompt
    rests = [prompt[prefix.length :].split("\n")[0] for prefix in prefixes(work, "ann")]
    assert rests == ["### USER: B", "### ASSISTANT: C", "### USER: D", "### RESPONSE: "]


@pytest.mark.parametrize("whole", [prose("é", 40_000), tuple(range(40_000))], ids=["text", "ids"])
@pytest.mark.parametrize("length", [32, 100, 255, 256, 1000, 5000, 30_001])
def test_growing_raw_prompt_matches_its_earlier_self(whole, length):
    before, after = (prefixes(raw(whole[:end]), "ann") for end in (length, length + min(length, 700)))
    assert max(prefix.length for prefix in before if prefix in after) > max(length - 256, length // 2 - 1)
    assert before[-1].length == length
    assert len(after) <= 12


def test_raw_prompt_of_a_few_words_matches_its_earlier_self():
    text = prose("Q:", 250)
    for length in range(4, 200):
        before, after = digests(raw(text[:length])), digests(raw(text[: length + 50]))
        assert set(before) & set(after)


def test_image_counts_by_allowance():
    picture = Message("user", (Image("data:image/png;base64," + "A" * 10**6),))
    assert 500 < prefixes(work_of([picture]), "ann")[-1].tokens < 1000


def test_embeddings_have_none():
    assert prefixes(Work((Call(prompt="x" * 100),), task="embed"), "ann") == ()


def test_long_messages_that_begin_alike_have_a_prefix_in_common():
    def of(question):
        call = Call((Message.of("user", "A long document. " * 6000 + question),))
        return prefixes(Work((call,)), "seed")

    first, second = of("Who?"), of("Why?")
    assert first[:-1] == second[:-1] and first[-1] != second[-1]
    assert [each.tokens for each in first[:-1]] == [1024, 2048, 4096, 8192, 16384]
