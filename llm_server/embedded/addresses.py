"""Where a launcher's engines listen, and the backends by which the rest of the service knows them."""

import secrets
import socket
from contextlib import suppress
from urllib.parse import quote, urlsplit

import msgspec

from llm_server.backends.endpoint import LaunchedBackend
from llm_server.config import BackendConfig, ServerConfig
from llm_server.embedded.data_folder import DataFolder, write_private
from llm_server.embedded.engine_process import free_port
from llm_server.embedded.engines import Engine, Plan
from llm_server.runtime import listener

LOOPBACK = "127.0.0.1"


class Addresses:
    """An engine keeps its port while it is unloaded, and over a restart, if that stays free."""

    def __init__(self, folder: DataFolder, host: str) -> None:
        self._folder = folder
        self._host = host
        self._key = secrets.token_hex(24)
        self._ports: dict[str, int] = {}
        self._last_ports: dict[str, int] = {}
        with suppress(OSError, msgspec.DecodeError):
            self._last_ports = msgspec.json.decode(folder.ports.read_bytes(), type=dict[str, int])

    def backends_of(self, plan: Plan) -> dict[str, LaunchedBackend]:
        fixed = {engine.model.port or 0 for engine in plan.engines.values()}
        backends = {id: self._backend(engine, plan, fixed) for id, engine in plan.engines.items()}
        write_private(self._folder.ports, msgspec.json.encode({id: self._ports[id] for id in backends}))
        return backends

    def forget_port(self, id: str) -> None:
        del self._ports[id]

    def _backend(self, engine: Engine, plan: Plan, fixed: set[int]) -> LaunchedBackend:
        host, model = plan.devices[engine.device].address or self._host, engine.model
        if engine.id not in self._ports:
            taken = {*self._ports.values(), *fixed}
            self._ports[engine.id] = model.port or free_port(host, self._last_ports.get(engine.id), taken)
        saves = any("{state_dir}" in word for word in engine.command)
        return LaunchedBackend(
            url=listener.url(host, self._ports[engine.id]),
            kind="llama.cpp" if model.source else "auto",
            slots=None if model.source else model.slots,
            context=None if model.source else model.context,
            state_dir=str(self._folder.states / engine.id) if saves else "",
            fixed_id=engine.id,
            device=engine.device,
            key=self._key,
            takes_turns=engine.device in plan.crowded,
        )


def refused_backend(name: str, device: str, reason: str) -> LaunchedBackend:
    """Stands for a model that cannot run here, and is always down with the reason."""
    url = f"http://embedded.invalid/{quote(name, safe='')}"
    return LaunchedBackend(url=url, down_reason=reason, fixed_id=BackendConfig(url, model=device).id)


def own_address(server: ServerConfig) -> str:
    """The address from which this machine reaches Redis, and so the likeliest that the others can reach."""
    first = urlsplit(server.redis_url).netloc.rpartition("@")[2].partition(",")[0]  # Sentinel names several
    with suppress(OSError, ValueError):
        if host := urlsplit(f"//{first}").hostname:
            family, *_, address = min(socket.getaddrinfo(host, 6379, type=socket.SOCK_DGRAM))
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # this only chooses a route, and sends nothing
                return str(probe.getsockname()[0])
    return LOOPBACK
