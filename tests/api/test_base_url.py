import anthropic
import openai
import pytest

HI = [{"role": "user", "content": "Hi"}]
SLIPS = ["", "/", "/v1", "/v1/", "/v1/v1", "//v1//", "/v1/chat/completions", "/v1/responses", "/v1/messages"]


@pytest.mark.parametrize("base", SLIPS)
def test_every_dialect_works_with_a_slip_in_its_base_url(gateway, base):
    gateway.engine.reply = "Hello"
    options = {"base_url": gateway.url + base, "api_key": gateway.key, "max_retries": 0}
    with openai.OpenAI(**options) as sdk:
        assert sdk.chat.completions.create(model="chat", messages=HI).choices[0].message.content == "Hello"
        assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("chat").id]
        response = sdk.responses.create(model="chat", input="Hi")
        assert sdk.responses.retrieve(response.id).output_text == "Hello"
    with anthropic.Anthropic(**options) as sdk:
        assert sdk.messages.create(model="chat", messages=HI, max_tokens=9).content[0].text == "Hello"
        assert sdk.messages.count_tokens(model="chat", messages=HI).input_tokens > 0
    assert gateway.post(f"{base}/completions", {"prompt": "Hi"}).json()["choices"][0]["text"] == "Hello"
    assert gateway.post(f"{base}/generate", {"inputs": "Hi"}).json()["generated_text"] == ["Hello"]
    assert gateway.get(f"{base.removesuffix('/')}/v1/models/").json()["object"] == "list"


def test_a_mended_path_is_not_redirected_and_keeps_its_key_check_and_error_shape(gateway):
    response = gateway.post("//messages/", {}, key="wrong", allow_redirects=False)
    assert (response.status_code, response.json()["type"]) == (401, "error")


@pytest.mark.parametrize("path", ["/", "/v1", "/api/v1/chat/completions", "/v1/messages/batches"])
def test_any_other_path_is_told_what_the_base_url_is(gateway, path):
    response = gateway.post(path, {"messages": HI})
    assert response.status_code in (404, 405)
    assert "address with /v1 for OpenAI's clients" in response.json()["error"]["message"]


def test_a_wrong_method_is_told_the_right_one(gateway):
    assert "takes POST" in gateway.get("/chat/completions").json()["error"]["message"]


@pytest.mark.parametrize("path", ["/admin/", "/metrics", "/stats"])
def test_the_operators_pages_are_not_reached_through_v1(gateway, path):
    assert gateway.get(path).status_code != 404
    assert gateway.get(f"/v1{path}").status_code == 404


@pytest.mark.parametrize("path", ["/health", "/v1/health"])
def test_health_needs_no_key(gateway, path):
    assert gateway.get(path, key="").json() == {"status": "ok"}
