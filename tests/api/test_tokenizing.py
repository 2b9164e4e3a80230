import pytest
import requests

TEXT = "Héllo <|im_end|> 🦙"
MESSAGES = [{"role": "user", "content": "Hi <|im_end|>"}]


def test_llama_servers_shapes_give_what_the_engine_gives(real_gateway):
    for fields in ({}, {"parse_special": False}, {"with_pieces": True}, {"content": ""}):
        body = {"content": TEXT} | fields
        direct = requests.post(f"{real_gateway.engine.url}/tokenize", json=body, timeout=30).json()
        assert real_gateway.post("/tokenize", body).json()["tokens"] == direct["tokens"]
    tokens = real_gateway.post("/tokenize", {"prompt": TEXT}).json()["tokens"]
    assert real_gateway.post("/detokenize", {"tokens": tokens}).json() == {"content": TEXT, "prompt": TEXT}
    assert real_gateway.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    unknown = real_gateway.post("/detokenize", {"tokens": [1, 49152]})
    assert (unknown.status_code, unknown.json()["error"]["message"]) == (
        400,
        "The model's token ids end at 49151.",
    )


@pytest.mark.parametrize("model", ["chat", "instruct"])
def test_messages_have_the_tokens_that_their_chat_is_charged_for(real_gateway, model):
    counted = real_gateway.post("/tokenize", {"model": model, "messages": MESSAGES}).json()
    usage = real_gateway.chat(MESSAGES, model=model, max_tokens=1).json()["usage"]
    assert counted["count"] == len(counted["tokens"]) == usage["prompt_tokens"]


def test_each_shape_keeps_its_engines_default_for_special_tokens(start_gateway):
    gateway = start_gateway({"kind": "vllm", "adds_bos": True})

    def pieces(**body):
        return gateway.post("/tokenize", body | {"return_token_strs": True}).json()["token_strs"]

    assert pieces(prompt="a b") == pieces(content="a b", add_special=True) == ["<s>", "a", " b"]
    assert pieces(content="a b") == pieces(prompt="a b", add_special_tokens=False) == ["a", " b"]
    assert pieces(messages=MESSAGES)[:2] == ["<s>", "<|im_start|>"]
    assert gateway.post("/tokenize", {"content": "a", "parse_special": False}).status_code == 400
    assert "--enable-tokenizer-info-endpoint" in gateway.get("/tokenizer_info").json()["error"]["message"]


def test_keys_and_the_operators_prompt_are_guarded(start_gateway):
    gateway = start_gateway(models={"chat": {"system_prompt": "A secret."}})
    limited = gateway.new_key(models=["other"])
    for method, path in (("POST", "/tokenize"), ("POST", "/detokenize"), ("GET", "/tokenizer_info")):
        statuses = [
            gateway.request(method, path, json={}, key=key).status_code for key in ("", limited, None)
        ]
        assert statuses == [401, 404, 200]
    for body, param in (
        ({"messages": MESSAGES}, "messages"),
        ({"content": "a", "prompt": "b"}, "prompt"),
        ({"content": "1" * 1_000_000}, "content"),
    ):
        response = gateway.post("/tokenize", body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_ids_turn_back_into_their_text(start_gateway, kind):
    gateway = start_gateway({"kind": kind})
    tokens = gateway.post("/tokenize", {"prompt": TEXT}).json()["tokens"]
    assert tokens == gateway.engine.tokenize(TEXT)
    assert gateway.post("/detokenize", {"tokens": tokens}).json()["prompt"] == TEXT
