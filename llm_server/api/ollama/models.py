"""Models as Ollama describes them. The gateway does not know their sizes and dates, so those are blank."""

import hashlib
from typing import Any

from llm_server.api.openai.models import model_entry
from llm_server.pipeline.catalog import Catalog
from llm_server.prompt.infill import can_infill
from llm_server.prompt.target import target_of

_ARCHITECTURE = "llm-server"  # clients only use it to find the key that holds the context
_NO_DATE = "0001-01-01T00:00:00Z"  # Go's zero time, which the command line shows as "Never"
_DETAILS = {
    "parent_model": "",
    "format": "",
    "family": _ARCHITECTURE,
    "families": [_ARCHITECTURE],
    "parameter_size": "",
    "quantization_level": "",
}


def listed(shown: str) -> dict[str, Any]:
    """An entry of /api/tags."""
    digest = hashlib.sha256(shown.encode()).hexdigest()  # the command line shows its start as an id
    entry = {"name": shown, "model": shown, "modified_at": _NO_DATE, "size": 0, "digest": digest}
    return entry | {"details": _DETAILS}


def running(catalog: Catalog, names: dict[str, str]) -> list[dict[str, Any]]:
    """The entries of /api/ps: those of `names` whose model has an engine that is ready."""
    entries = []
    for shown, name in names.items():
        model = catalog.known(name)
        if any(model.state_of(engine.id) == "ready" for engine in model.engines):
            context = model_entry(catalog, shown, name)["max_model_len"]
            entries.append(
                listed(shown) | {"expires_at": _NO_DATE, "size_vram": 0, "context_length": context}
            )
    return entries


def described(catalog: Catalog, shown: str, name: str) -> dict[str, Any]:
    """The answer of /api/show."""
    facts = {"general.architecture": _ARCHITECTURE, "general.basename": shown}
    if context := model_entry(catalog, shown, name)["max_model_len"]:
        facts[f"{_ARCHITECTURE}.context_length"] = context
    return {
        "modelfile": "",
        "parameters": "",
        "template": "",
        "details": _DETAILS,
        "model_info": facts,
        "capabilities": _capabilities(catalog, name),
        "modified_at": _NO_DATE,
    }


def _capabilities(catalog: Catalog, name: str) -> list[str]:
    model = catalog.known(name)
    if model.tasks[0] != "chat":
        return [model.tasks[0]]
    able = {"completion": True, "tools": True}  # where a template has no tools, the prompt describes them
    if model.engines:
        target = target_of(model.config, model.infos)
        able["insert"] = can_infill(target)
        able["vision"] = target.sees_images
        able["thinking"] = any(info.thinks_before_grammar for info in model.infos)
    return [capability for capability, has in able.items() if has]
