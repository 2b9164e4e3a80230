import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.errors import CONTEXT_EXCEEDED, EngineError, GatewayError
from llm_server.generation import Image, Message
from llm_server.prompt.counting import IMAGE_TOKENS, Tokenizer
from tests.prompt.conversations import (
    Count,
    assistant,
    call_for,
    chat,
    engine,
    prepared,
    prose,
    step,
    system,
    user,
)

TOOLS = [engine(has_tools=True)]


def refusal(messages, **options):
    with pytest.raises(GatewayError) as caught:
        prepared(messages, **options)
    assert (caught.value.status, caught.value.code) == (400, CONTEXT_EXCEEDED)
    return caught.value.message


def moves(calls):
    """How often a prompt does not start with the whole of the one before it."""
    pairs = itertools.pairwise(call.messages for call in calls)
    return sum(after[: len(before)] != before for before, after in pairs)


def test_keeps_the_system_message_the_opening_exchange_and_the_newest_turns():
    messages, count = chat(100), Count()
    result = prepared(messages, count=count)
    kept = list(result.work.calls[0].messages)
    assert kept[:3] == messages[:3]
    assert kept[3].role == "user"
    assert kept[3:] == messages[3 - len(kept) :]
    assert result.trimmed == len(messages) - len(kept) > 0
    assert 1700 < result.prompt_tokens == count.size(result.work.calls[0]) <= 3072


def test_conversation_that_just_fits_is_left_whole():
    messages, count = chat(28), Count()
    messages[-1] = user("x" * 4 * (3072 - count.size(call_for(messages[:-1], count=count)) - 5))
    result = prepared(messages, count=count)
    assert (result.trimmed, result.prompt_tokens) == (0, 3071)


def test_large_opening_exchange_is_dropped():
    messages = chat(100)
    messages[1] = user(prose("essay", 4000))
    kept = call_for(messages, count=Count()).messages
    assert list(kept[1:]) == messages[1 - len(kept) :]


def test_opening_exchange_gives_way_to_a_large_last_turn():
    messages = [*chat(10)[:-1], user(prose("essay", 4 * 4020))]
    result = prepared(messages, count=Count())
    assert result.work.calls[0].messages == (messages[0], messages[-1])
    assert result.max_tokens == 4096 - result.prompt_tokens


def test_system_messages_in_the_dropped_middle_stay():
    messages = chat(100)
    messages.insert(41, system("Answer in French."))
    assert call_for(messages, count=Count()).messages[3] == messages[41]


@pytest.mark.parametrize("earlier", range(12, 32, 3))
def test_document_pasted_a_turn_ago_is_kept_when_it_fits(earlier):
    document = user(prose("contract", 9000))
    messages = [*chat(earlier)[:-1], document, assistant("Read."), user("Who signs it?")]
    assert document in call_for(messages, count=Count()).messages


def test_turns_after_a_message_too_large_to_keep_all_stay():
    later = chat(4)[1:]
    messages = [*chat(3)[:-1], user(prose("log", 100_000)), assistant("Seen."), *later]
    assert list(call_for(messages, count=Count()).messages) == messages[:3] + later


def test_agent_loop_keeps_its_task_and_whole_steps_and_seldom_moves():
    messages, calls, count = [system("Use tools."), user("Survey the weather.")], [], Count()
    for number in range(150):
        messages += step(f"s{number}", 100, calls=2)
        calls.append(call_for(messages, engines=TOOLS, count=count))
    kept = list(calls[-1].messages)
    assert kept[:2] == messages[:2]
    assert kept[2].tool_calls
    assert kept[2:] == messages[2 - len(kept) :]
    assert max(map(count.size, calls)) <= 3072
    assert 0 < moves(calls) <= 20


def test_task_and_outcome_of_a_long_first_turn_stay():
    steps = [message for number in range(60) for message in step(f"s{number}")]
    messages = [user("Survey the weather."), *steps, assistant("All sunny."), *chat(60)[1:]]
    kept = call_for(messages, engines=TOOLS, count=Count()).messages
    assert kept[:2] == (user("Survey the weather."), assistant("All sunny."))
    assert kept[2].role == "user"


@st.composite
def conversations(draw):
    chance = random.Random(draw(st.integers(0, 2**32)))
    sizes = draw(st.lists(st.sampled_from([10, 60, 300, 900]), min_size=1, max_size=3))
    messages = [system(prose("rules", draw(st.sampled_from([10, 1500]))))]
    for turn in range(draw(st.integers(1, 40))):
        messages.append(user(prose(f"q{turn}", chance.choice(sizes))))
        for number in range(chance.choice([0, 0, 0, 1, 2, 25])):
            made = step(f"s{turn}.{number}", chance.choice(sizes), chance.choice([1, 1, 2]))
            if chance.random() < 0.1:
                made.insert(1, user(f"hurry {turn}.{number}"))
            messages += made
        messages.append(assistant(prose(f"a{turn}", chance.choice(sizes))))
        if chance.random() < 0.05:
            messages.append(system(f"note {turn}"))
    while messages[-1].role in ("assistant", "system"):
        messages.pop()
    return messages


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150)
@given(conversations(), st.sampled_from([1.5, 3, 4, 7]), st.sampled_from([None, 1, 200, 10**6]))
def test_any_conversation_fits_and_keeps_what_must_stay(messages, bytes_per_token, max_tokens):
    count = Count(bytes_per_token)
    result = prepared(messages, engines=TOOLS, count=count, max_tokens=max_tokens)
    call = result.work.calls[0]
    assert count.size(call) + min(max_tokens or 1024, 1024) <= 4096
    assert len(count.seen) <= 5
    spoken = [message for message in call.messages if message.role != "system"]
    remaining = iter(messages)
    assert all(message in remaining for message in spoken)
    assert (spoken[0].role, spoken[-1]) == ("user", messages[-1])
    assert [message for message in messages if message.role == "user"][-1] in spoken
    made = [made.id for message in spoken for made in message.tool_calls]
    assert made == [message.tool_call_id for message in spoken if message.role == "tool"]
    systems = "\n\n".join(message.text for message in call.messages if message.role == "system")
    assert systems == "\n\n".join(message.text for message in messages if message.role == "system")
    assert result.trimmed == sum(message.role != "system" for message in messages) - len(spoken)


@pytest.mark.slow
@pytest.mark.parametrize("bytes_per_token", [1.3, 2, 3, 4, 5.5, 8])
def test_cuts_stay_still_whatever_the_engine_counts_and_as_max_tokens_varies(bytes_per_token):
    count, chance = Count(bytes_per_token), random.Random(1)
    messages = chat(150, size=int(46 * bytes_per_token))
    results = [
        prepared(messages[:end], count=count, max_tokens=chance.randint(480, 540)) for end in range(2, 301, 2)
    ]
    assert 0 < moves([result.work.calls[0] for result in results]) <= 15
    used = [result.prompt_tokens for result in results if result.trimmed]
    assert sum(used) / len(used) >= 0.7 * (4096 - 512)
    assert len(count.seen) <= 2 * len(results)


def test_cuts_are_the_same_with_and_without_tiktoken(encoding):
    messages = chat(90)
    for end in range(50, 181, 2):
        planned = call_for(messages[:end], count=Count(3.5), tokenizer=Tokenizer(encoding))
        assert planned == call_for(messages[:end], count=Count(3.5))


def test_cuts_stay_still_on_an_engine_that_cannot_count():
    messages = chat(150)
    calls = [call_for(messages[:end]) for end in range(2, 301, 2)]
    assert 0 < moves(calls) <= 15
    assert max(map(Count().size, calls)) <= 3072


def test_each_overflow_retry_cuts_further():
    sizes = [
        len(call_for(chat(100), overflow_retries=overflow_retries).messages) for overflow_retries in range(4)
    ]
    assert sizes == sorted(set(sizes), reverse=True)


def test_overflow_retry_with_nothing_left_to_cut_is_refused():
    messages = [user(prose("essay", 14_000))]
    assert call_for(messages).messages == tuple(messages)
    assert "by the engine's count" in refusal(messages, overflow_retries=2)


def test_overflow_retry_lowers_the_limit_of_a_prompt_that_cannot_be_cut():
    options = {"engines": [engine(stops_at_context=False)], "max_tokens": 4000}
    first, second = (call_for([user(prose("essay", 11_000))], overflow_retries=n, **options) for n in (0, 1))
    assert 0 < second.max_tokens < first.max_tokens


def test_count_that_fails_falls_back_on_the_estimate():
    def down(call):
        raise EngineError(503, "engine_unavailable", "down")

    assert call_for(chat(100), count=down) == call_for(chat(100))


def test_huge_max_tokens_does_not_squeeze_out_the_history():
    huge, absent = (prepared(chat(100), count=Count(), max_tokens=limit) for limit in (10**6, None))
    assert huge.trimmed == absent.trimmed
    assert huge.work.calls[0].max_tokens == 4096 - huge.prompt_tokens


def test_images_take_room_by_allowance_and_not_by_their_bytes():
    picture = Image("data:image/png;base64," + "A" * 100_000)
    messages = [m for n in range(10) for m in (Message("user", (f"q{n}", picture)), assistant("A cat."))][:-1]
    kept = call_for(messages, engines=[engine(has_images=True)], count=Count()).messages
    assert 2 <= sum(picture in message.parts for message in kept) <= 3072 // IMAGE_TOKENS


def test_huge_history_takes_few_counts_each_near_the_context():
    messages, count = (
        chat(1, size=100) + [assistant(prose("a", 100)), user(prose("q", 100))] * 50_000,
        Count(),
    )
    assert prepared(messages, count=count).trimmed > 99_000
    assert len(count.seen) <= 3
    assert max(count.seen) < 4096


def test_last_turn_that_cannot_fit_is_refused_with_the_numbers():
    count = Count()
    message = refusal([*chat(5)[:-1], user("x" * 20_000)], count=count)
    assert "4096 tokens" in message
    assert f"take {count.seen[-1]} tokens" in message


def test_huge_message_is_refused_without_a_count():
    count = Count()
    assert "about 25000" in refusal([user("x" * 10_000_000)], count=count)
    assert count.seen == []


def test_operator_can_choose_refusal():
    count = Count()
    assert prepared(chat(36), model={"overflow": "refuse"}, count=count).trimmed == 0
    assert count.seen[-1] > 3072
    message = refusal(chat(50), model={"overflow": "refuse"}, count=count)
    assert f"take {count.seen[-1]} tokens" in message


def test_loop_with_a_user_message_between_each_call_and_its_result_is_trimmed():
    messages = [user("Go.")]
    for number in range(100):
        call, result = step(f"s{number}")
        messages += [call, user(f"Also {number}."), result]
    kept = list(call_for(messages, engines=TOOLS, count=Count()).messages)
    assert (kept[0].role, kept[1].role) == ("user", "assistant")
    assert kept[1:] == messages[1 - len(kept) :]
    assert 30 < len(kept) < len(messages)
