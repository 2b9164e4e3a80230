import json
import random

import pytest

from llm_server.api.json_limits import MAX_KEYS, check_structure
from llm_server.config import LimitsConfig
from llm_server.errors import GatewayError


@pytest.mark.parametrize("seed", range(3))
def test_limits_count_structure_and_never_text(seed):
    draw = random.Random(seed)

    def text():
        length = draw.choice([0, 3, 30, 60_000 * (draw.random() < 0.05)])
        return "".join(draw.choices('[]{}"\\ a,:', k=length))

    for _ in range(40):
        value, depth = text(), draw.randint(8, 12)
        for _ in range(depth):
            value = draw.choice([[text(), value], {text(): value}])
        data = json.dumps(value).encode()
        check_structure(data, LimitsConfig(max_json_depth=depth, max_json_values=2 * depth))
        with pytest.raises(GatewayError, match="max_json_depth"):
            check_structure(data, LimitsConfig(max_json_depth=depth - 1))
        with pytest.raises(GatewayError, match="max_json_values"):
            check_structure(data, LimitsConfig(max_json_values=2 * depth - 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "items",
    [
        [{"role": "user", "content": "a"}] * LimitsConfig().max_messages,
        [{"role": "user", "content": [{"type": "text", "text": "a"}]}] * 100_000,
        [list(range(512))] * LimitsConfig().max_inputs,
    ],
    ids=["messages", "messages in parts", "token ids"],
)
def test_densest_real_bodies_pass_and_as_many_bytes_of_empty_objects_do_not(items):
    data = json.dumps(items, separators=(",", ":")).encode()
    check_structure(data, LimitsConfig())
    with pytest.raises(GatewayError, match="objects and arrays"):
        check_structure(b"[%b{}]" % (b"{}," * (len(data) // 3)), LimitsConfig())


@pytest.mark.slow
@pytest.mark.parametrize("value", [":", {"a": {"b": "some text"}}])
def test_keys_are_counted_for_each_object(value):
    full = dict.fromkeys(map(str, range(MAX_KEYS)), value)
    check_structure(json.dumps({"a": full, "b": full}).encode(), LimitsConfig())
    with pytest.raises(GatewayError, match="more keys"):
        check_structure(json.dumps([full | {"one more": 1}]).encode(), LimitsConfig())
