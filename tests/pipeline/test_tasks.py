import pytest

from llm_server.backends.tasks import tasks_of
from llm_server.config import ModelConfig
from llm_server.generation import EngineInfo

TASKS = {
    "ranker": "rerank",
    "chat": "chat",
    "embedder": "embedding",
    "whisper": "transcription",
    "vllm-ranker": "rerank",
    "vllm-embedder": "embedding",
    "other-ranker": "rerank",
    "other-whisper": "transcription",
}
HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "chat": ("/v1/chat/completions", {"messages": HI}),
    "completion": ("/v1/completions", {"prompt": "Hi"}),
    "messages": ("/v1/messages", {"messages": HI, "max_tokens": 5}),
    "embedding": ("/v1/embeddings", {"input": "Hi"}),
    "rerank": ("/v1/rerank", {"query": "Hi", "documents": ["a"]}),
}


def ask(lab, kind, model, **options):
    if kind == "transcription":
        form = {"data": {"model": model}, "files": {"file": ("a.mp3", b"sound")}}
        return lab.request("POST", "/v1/audio/transcriptions", **form, **options)
    path, body = ROUTES[kind]
    return lab.post(path, body | {"model": model}, **options)


def test_the_lists_show_each_task(lab):
    with lab.client() as client:
        assert {model.id: model.task for model in client.models.list()} == TASKS
    assert {model["id"]: model["task"] for model in lab.get("/stats").json()["models"]} == TASKS
    shown = {name: lab.post("/api/show", {"model": name}).json()["capabilities"] for name in TASKS}
    assert [name for name in TASKS if "completion" in shown[name]] == ["chat"]
    assert [name for name in TASKS if "embedding" in shown[name]] == ["embedder", "vllm-embedder"]
    assert '<span class="example">chat</span>' in lab.get("/").text


@pytest.mark.parametrize(
    ("kind", "model", "better"),
    [
        ("chat", "embedder", "chat"),
        ("completion", "whisper", "chat"),
        ("messages", "vllm-ranker", "chat"),
        ("embedding", "ranker", "embedder"),
        ("embedding", "other-ranker", "embedder"),
        ("rerank", "chat", "ranker"),
        ("rerank", "embedder", "ranker"),
        ("transcription", "chat", "whisper"),
    ],
)
def test_the_wrong_kind_of_request_is_told_of_a_model_that_would_do(lab, kind, model, better):
    refused = ask(lab, kind, model)
    error = refused.json()["error"]
    assert (refused.status_code, error["code"], error["param"]) == (400, "unsupported_parameter", "model")
    assert f"task is {TASKS[model]}" in error["message"]
    assert error["message"].endswith(f"Use '{better}'.")
    assert not lab.engines[model].requests
    assert ask(lab, kind, better).status_code == 200


def test_only_a_model_of_the_account_is_named(lab):
    key = lab.new_key(models=["chat", "other-ranker"])
    assert "Use 'other-ranker'." in ask(lab, "rerank", "chat", key=key).text
    refused = ask(lab, "transcription", "", key=key)
    assert refused.status_code == 400
    assert "No model of this account's can" in refused.text
    assert "whisper" not in refused.text


@pytest.mark.parametrize(
    ("kind", "model"),
    [("chat", "chat"), ("embedding", "embedder"), ("rerank", "ranker"), ("transcription", "whisper")],
)
def test_no_name_picks_the_first_model_of_the_task(lab, kind, model):
    assert ask(lab, kind, "").status_code == 200
    assert [name for name, engine in lab.engines.items() if engine.requests] == [model]


def test_what_an_engine_does_beside_its_task_is_served(lab):
    assert ask(lab, "embedding", "chat").status_code == 200
    assert ask(lab, "embedding", "", key=lab.new_key(models=["ranker", "chat"])).json()["model"] == "chat"
    assert ask(lab, "rerank", "vllm-embedder").status_code == 200
    assert len(lab.post("/tokenize", {"model": "embedder", "content": "two words"}).json()["tokens"]) == 2


@pytest.mark.parametrize(
    ("setting", "told", "embeds", "tasks"),
    [
        (None, (), True, ("chat", "embedding")),
        ("embedding", (), True, ("embedding",)),
        ("embedding", ("chat", "embedding"), True, ("embedding",)),
        ("chat", ("embedding",), True, ("chat", "embedding")),
        ("chat", ("chat", "transcription"), False, ("chat", "transcription")),
    ],
)
def test_the_setting_beats_the_engine(setting, told, embeds, tasks):
    info = EngineInfo("any", 1, 512, "", tasks=told, embeds=embeds)
    assert tasks_of(ModelConfig(task=setting), [info]) == tasks
