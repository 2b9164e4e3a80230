"""The list of models. OpenAI's and Anthropic's clients ask the same route, so it has the fields of both."""

from typing import Any

from llm_server.catalog import Catalog
from llm_server.store.accounts import Account


def model_list(catalog: Catalog, account: Account) -> dict[str, Any]:
    data = [model_entry(catalog, shown, name) for shown, name in catalog.names_for(account).items()]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last}


def model_entry(catalog: Catalog, shown: str, name: str) -> dict[str, Any]:
    model = catalog.known(name)
    context = min(filter(None, (model.config.context, *[info.context for info in model.infos])), default=None)
    return {
        "id": shown,
        "object": "model",
        "created": 0,  # no engine tells when its model was made
        "owned_by": "llm-server",
        "max_model_len": context,
        "type": "model",
        "display_name": shown,
        "created_at": "1970-01-01T00:00:00Z",
        "max_input_tokens": context,
        "lifecycle": "active",
        "max_tokens": model.config.max_output_tokens or context,
    }
