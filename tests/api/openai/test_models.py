import anthropic
import openai
import pytest
from anthropic.types import ModelInfo
from openai.types import Model

from tests.support.scripted import ScriptedEngine
from tests.support.wire import strictly


def test_the_list_fits_both_sdks(gateway, client):
    [entry] = gateway.get("/v1/models").json()["data"]
    assert strictly(Model, entry).id == "chat"
    assert strictly(ModelInfo, entry).max_input_tokens == 2048
    assert [model.id for model in client.models.list()] == ["chat"]
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key) as other:
        assert [model.id for model in other.models.list()] == ["chat"]
        assert other.models.retrieve("chat").display_name == "chat"
    assert gateway.get("/v1/models", key="").status_code == 401


def test_aliases_are_listed_and_a_hidden_name_is_never_shown(start_gateway):
    with ScriptedEngine() as engine:
        hidden = {"aliases": ["team/small"], "expose_name": False, "backends": [{"url": engine.url}]}
        gateway = start_gateway(engine, models={"chat": {"aliases": ["gpt-4o"]}, "secret": hidden})
        with gateway.client() as client:
            assert [model.id for model in client.models.list()] == ["chat", "gpt-4o", "team/small"]
            assert client.models.retrieve("team/small").id == "team/small"
        assert gateway.chat(model="gpt-4o").json()["model"] == "chat"
        assert "secret" not in gateway.chat(model="team/small", stream=True).text
        with gateway.client(gateway.new_key(models=["team/small"])) as client:
            assert [model.id for model in client.models.list()] == ["team/small"]
            with pytest.raises(openai.NotFoundError):
                client.models.retrieve("chat")
