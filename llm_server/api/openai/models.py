"""The list of models. OpenAI's and Anthropic's clients ask the same route, so it has the fields of both."""

from typing import Any

from llm_server.accounts.keys import Account
from llm_server.pipeline.catalog import Catalog
from llm_server.pipeline.core import Pipeline
from llm_server.pipeline.listing import listed_names


def model_list(pipeline: Pipeline, account: Account) -> dict[str, Any]:
    names = listed_names(pipeline, account)
    data = [model_entry(pipeline.catalog, shown, name) for shown, name in names.items()]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}


def model_named(pipeline: Pipeline, account: Account, asked: str) -> dict[str, Any]:
    catalog = pipeline.catalog
    listed = listed_names(pipeline, account) if "@" in asked else {}
    return model_entry(catalog, asked, listed.get(asked) or catalog.resolve(asked, account))


def model_entry(catalog: Catalog, shown: str, name: str) -> dict[str, Any]:
    model = catalog.known(name)
    context = min(filter(None, (model.config.context, *[info.context for info in model.infos])), default=None)
    return {
        "id": shown,
        "object": "model",
        "created": 0,  # no engine tells when its model was made
        "owned_by": "llm-server",
        "task": model.tasks[0],
        "max_model_len": context,
        "type": "model",
        "display_name": shown,
        "created_at": "1970-01-01T00:00:00Z",
        "max_input_tokens": context,
        "lifecycle": "active",
        "max_tokens": model.config.max_output_tokens or context,
    }
