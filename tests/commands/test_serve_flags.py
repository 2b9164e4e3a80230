import os

import pytest

from llm_server.commands.model_flags import ModelFlags
from llm_server.config import parse_config
from llm_server.embedded.engines import engine_options
from llm_server.embedded.sources import ModelFiles
from llm_server.errors import SetupError

ENGINE = "http://127.0.0.1:8080"
TWO = {"a": {"source": "acme/a"}, "b": {"backends": [{"url": ENGINE}]}}


def models(in_file=None, **flags):
    return ModelFlags(**flags).apply(parse_config({"models": in_file or {}})).models


def test_with_nothing_given_the_starter_model_takes_any_name():
    ((name, model),) = models().items()
    assert (name, model.aliases) == ("smollm2-135m-instruct", ("*",))
    assert model.source == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_size_flags_reach_the_engine_with_the_context_for_each_slot():
    model = models(model="acme/Tiny-GGUF:Q8_0", context=1024, slots=3, gpu_layers=0)["tiny"]
    options = " ".join(engine_options(model, ModelFiles(("m.gguf",), "p.gguf")))
    for expected in ("-m m.gguf", "-np 3 -c 3072", "-ngl 0", "--mmproj p.gguf", "--embeddings"):
        assert expected in options


def test_backends_get_the_upstream_name_and_sizes():
    model = models(backend=(ENGINE, ENGINE + "/b"), model="llama3:8b", slots=2)["llama3:8b"]
    assert not model.source
    assert [(b.url, b.model, b.slots) for b in model.backends] == [
        (ENGINE, "llama3:8b", 2),
        (ENGINE + "/b", "llama3:8b", 2),
    ]


def test_flags_replace_the_engine_of_the_only_model_and_keep_its_other_settings():
    model = models({"chat": {"system_prompt": "Hi", **TWO["b"]}}, model="acme/b")["chat"]
    assert (model.source, model.backends, model.system_prompt) == ("acme/b", (), "Hi")


@pytest.mark.parametrize(
    ("in_file", "flags", "message"),
    [
        (TWO, {"model": "acme/c"}, "several models"),
        (TWO | {"c": {}}, {}, "models.c needs a source or backends"),
        (None, {"backend": ("localhost:8080",)}, "url must look like"),
        (None, {"backend": (ENGINE,), "model": __file__}, "either a GGUF file"),
        (None, {"backend": (ENGINE,), "gpu_layers": 1}, "--gpu-layers"),
        (None, {"slots": 0}, "slots"),
        (None, {"models_dir": __file__}, "is not a folder"),
        (None, {"models_dir": os.path.dirname(__file__)}, "has no GGUF file"),
    ],
)
def test_flags_that_make_no_sense_are_refused(in_file, flags, message):
    with pytest.raises(SetupError, match=message):
        models(in_file, **flags)


def test_a_folder_adds_its_models_to_those_of_the_file(tmp_path):
    names = [
        "a.gguf",
        "New Model.gguf",
        "mmproj-a.gguf",
        "big-00001-of-00002.gguf",
        "big-00002-of-00002.gguf",
    ]
    for path in (tmp_path / name for name in (*names, "x/model.gguf", "y/model.gguf", "notes.txt")):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    found = models(TWO, models_dir=str(tmp_path), slots=2)
    assert found.keys() == {"a", "b", "new-model", "big", "model", "y-model"}
    assert found["a"].source == "acme/a"
    assert (found["big"].source, found["big"].slots, found["big"].preload) == (
        str(tmp_path / names[3]),
        2,
        False,
    )
