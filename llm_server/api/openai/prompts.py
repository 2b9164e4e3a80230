"""A field that holds one text, one list of token ids, or a list of either."""

from typing import cast

from llm_server.errors import invalid
from llm_server.generation import Prompt
from llm_server.sampling import NonNegativeInt

Prompts = str | tuple[str | NonNegativeInt | tuple[NonNegativeInt, ...], ...]


def prompts_of(given: Prompts, param: str) -> tuple[Prompt, ...]:
    if isinstance(given, str):
        return (given,)
    kinds = set(map(type, given))
    if kinds == {int}:
        return (cast(Prompt, given),)
    if int in kinds:
        raise invalid(
            f"'{param}' mixes token ids with texts or lists. Put the ids in a list of their own.", param
        )
    if not all(given):
        param = f"{param}[{list(map(bool, given)).index(False)}]"
        raise invalid(f"'{param}' is empty.", param)
    return cast(tuple[Prompt, ...], given)
