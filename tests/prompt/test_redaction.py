import json
import random

import pytest

from llm_server.prompt.redaction import redact_engine_message, redact_own_message

OUT_OF_MEMORY = "CUDA error: out of memory (device 0: 'NVIDIA A10')"


def chat(*texts):
    return {"model": "qwen3-8b", "messages": [{"role": "user", "content": text} for text in texts]}


@pytest.mark.parametrize(
    ("message", "prompt", "kept"),
    [
        (OUT_OF_MEMORY, "I am out of ideas: an error in my memory of a device", OUT_OF_MEMORY),
        (OUT_OF_MEMORY, "Où est le café?", OUT_OF_MEMORY),
        ("model 'qwen3-8b' needs the role 'user'", "Hi", "model 'qwen3-8b' needs the role 'user'"),
        ("bad input: my dear diary, today\nI lied", "Read: my dear diary, today\nI lied", "bad input: […]"),
        ("cannot read 'plan b' at 3", "So plan B it is", "cannot read '[…]' at 3"),
        ("cannot read hunter2 at all", "My password is hunter2.", "cannot read […] at all"),
        ("cannot read tulip at all", "tulip", "cannot read […] at all"),
        ("near 'the launch is on Mon...", "Know that the launch is on Monday", "near '[…]..."),
        ("bad text 我的秘密计划 here", "这是我的秘密计划。", "bad text […] here"),
        ("Failed to parse input at pos 4: the reply", "Hi", "Failed to parse input at pos 4: […]"),
        ("error parsing tool call: raw='{\"a\": 1', err=EOF", "Hi", "error parsing tool call: raw= […]"),
    ],
)
def test_only_what_an_engine_quotes_is_removed(message, prompt, kept):
    assert redact_engine_message(message, chat(prompt)) == kept


def test_token_ids_are_a_prompt_too():
    assert redact_engine_message("bad: [9906, 1917]", {"prompt": [1, 9906, 1917]}) == "bad: [[…]]"


@pytest.mark.parametrize("seed", range(3))
def test_no_word_of_a_quote_is_left_however_it_is_escaped(seed):
    draw = random.Random(seed)
    for _ in range(100):
        words = ["".join(draw.choices("qzxjvw", k=draw.randint(3, 9))) for _ in range(30)]
        pieces = [word + draw.choice([" ", "\n", '" ', "'", " é ", "\\", ", ", "\t🙂"]) for word in words]
        start = draw.randrange(20)
        quote = draw.choice([str, repr, ascii, json.dumps])(
            "".join(pieces[start : start + draw.randint(4, 10)])
        )
        kept = redact_engine_message(f"Template failed on {quote} in line 3", chat("".join(pieces)))
        assert kept.startswith("Template failed on ") and kept.endswith(" in line 3")
        assert not [word for word in words if word in kept], kept


@pytest.mark.parametrize("value", ["tulip", "it's my plan", 'say "no"\n', "café ünï", "long words " * 40])
def test_our_own_message_loses_the_clients_values_and_keeps_its_fields(value):
    body = json.dumps({"store": True, "role": value}).encode()
    message = f"The model's 'role' or 'store' is not valid: {value!r}"[:200]
    assert redact_own_message(message, body, ("role",)) == "The model's 'role' or 'store' is not valid: '[…]'"
