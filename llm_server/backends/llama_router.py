"""llama-server's router mode, which starts a server for a model when a request names it.

Starting one may evict another, so probes ask only a model that is loaded, and only with `autoload=false`.
"""

from itertools import pairwise

from msgspec import Struct, field

from llm_server.backends.openai import ModelEntry

NOT_LOADED = b"model is not loaded"  # in its answer to a request with autoload=false


class _Status(Struct):
    value: str
    args: list[str] = field(default_factory=list)


class _Architecture(Struct):
    input_modalities: list[str] = field(default_factory=list)


class ListedModel(ModelEntry):
    """An entry of llama-server's /v1/models. Only a router gives it a `status`."""

    aliases: list[str] | None = None
    status: _Status | None = None
    architecture: _Architecture | None = None

    @property
    def is_unloaded(self) -> bool:
        """Also while it loads or sleeps. A request would wait for it, and a probe must not."""
        return self.status is not None and self.status.value != "loaded"

    @property
    def flags(self) -> dict[str, str]:
        """The command line that the router starts it with: each flag, and the word after it."""
        words = [*(self.status.args if self.status else ()), ""]
        return {flag: value for flag, value in pairwise(words) if flag.startswith("--") and flag != "--port"}

    @property
    def flagged_slots(self) -> int | None:
        return self._positive("--parallel")

    @property
    def flagged_context(self) -> int | None:
        """Of one slot."""
        total = self._positive("--ctx-size")
        return total and total // (1 if "--kv-unified" in self.flags else self.flagged_slots or 1)

    @property
    def takes_images(self) -> bool:
        return self.architecture is not None and "image" in self.architecture.input_modalities

    def _positive(self, flag: str) -> int | None:
        value = self.flags.get(flag, "")
        return int(value) or None if value.isdecimal() else None


class ListedModels(Struct):
    data: list[ListedModel]
