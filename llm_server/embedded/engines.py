"""From the settings to the engines that a launcher can start: one for each distinct model and device."""

import hashlib
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from llm_server.config import Config, DeviceConfig, ModelConfig, ModelTask, mib
from llm_server.embedded import downloads, hardware
from llm_server.embedded.data_folder import ENGINE_ID_LENGTH
from llm_server.embedded.default_build import tuned_options
from llm_server.embedded.processes import Supervisor
from llm_server.embedded.sources import ModelFiles
from llm_server.embedded.tasks import task_of, task_options
from llm_server.errors import SetupError

DEFAULT_SLOTS = 4
DEFAULT_CONTEXT = 4096
_KEEPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]


def engine_options(model: ModelConfig, files: ModelFiles) -> list[str]:
    slots, context = model.slots or DEFAULT_SLOTS, model.context or DEFAULT_CONTEXT
    # Without -np the slots would share one context. Prompts are saved on disk, by the gateway, not in RAM.
    options = ["-m", files.weights[0], "-np", slots, "-c", slots * context]
    options += ["--cache-ram", 0, "--no-webui"]
    if files.projector:
        options += ["--mmproj", files.projector]
    if model.gpu_layers is not None:
        options += ["-ngl", 999 if model.gpu_layers < 0 else model.gpu_layers]
    if model.threads:
        options += ["-t", model.threads]
    options += task_options(model, files.weights[0], context)
    return [*map(str, options), *model.engine_args]


@dataclass(frozen=True)
class Engine:
    id: str  # its backend's
    name: str  # of the first model that it serves
    model: ModelConfig
    device: str
    memory: int  # MiB
    command: list[str]  # with {host}, {port}, {key} and {state_dir} still to be filled in
    task: ModelTask | None = None

    @property
    def title(self) -> str:
        return f"{'llama-server' if self.model.source else Path(self.model.command[0]).name} for {self.name}"


@dataclass
class Plan:
    devices: dict[str, DeviceConfig] = field(default_factory=dict)
    engines: dict[str, Engine] = field(default_factory=dict)
    models: dict[str, list[str]] = field(default_factory=dict)  # the ids of each one's engines
    refused: dict[str, str] = field(default_factory=dict)  # by model, why it cannot run here
    crowded: set[str] = field(default_factory=set)  # the devices whose models do not all fit together


def plan_engines(config: Config, only: Collection[str], supervisor: Supervisor) -> Plan:
    """For the devices named in `only`, or for all. This downloads what is missing, and starts nothing."""
    if unknown := set(only) - config.devices.keys():
        raise SetupError(f"--device {min(unknown)}: there is no [devices.{min(unknown)}] in the settings.")
    plan = Plan({name: each for name, each in config.devices.items() if not only or name in only})
    wanted = {
        name: model
        for name, model in config.models.items()
        if model.is_launched and (not model.devices or plan.devices.keys() & model.devices)
    }
    if wanted and not config.devices:
        has_sources = any(model.source for model in wanted.values())
        program = downloads.program("llama-server", supervisor.run) if has_sources else None
        plan.devices = hardware.find_devices(program, partial(supervisor.run, quiet=True))
    for name, model in wanted.items():
        try:
            engines = _engines_of(name, model, plan.devices, config.devices, len(wanted), supervisor)
            _check_ports(engines, plan)
        except SetupError as error:
            plan.refused[name] = str(error)
            continue
        plan.models[name] = [plan.engines.setdefault(engine.id, engine).id for engine in engines]
    shared = {device for model in config.models.values() if model.backends for device in model.devices}
    for name, device in plan.devices.items():
        total = sum(engine.memory for engine in plan.engines.values() if engine.device == name)
        if total > mib(device.memory_gb) or name in shared:
            plan.crowded.add(name)
    return plan


def _engines_of(
    name: str,
    model: ModelConfig,
    devices: Mapping[str, DeviceConfig],
    declared: Mapping[str, DeviceConfig],
    model_count: int,
    supervisor: Supervisor,
) -> list[Engine]:
    """One for each of this machine's `devices` that it fits. `declared` has those of other machines too."""
    usable = {each: device for each, device in devices.items() if not model.devices or each in model.devices}
    memory, on_gpu, task = model.memory_gb and mib(model.memory_gb), None, None
    identity: list[object]
    if model.command:
        command, identity = [*_KEEPER, *model.command], [model.command, model.slots, model.context]
    else:
        from llm_server.embedded.gguf_memory import memory_need

        files = downloads.model(model.source, supervisor.run)
        program, options = downloads.program("llama-server", supervisor.run), engine_options(model, files)
        task, first = task_of(model, files.weights[0]), next(iter(usable.values()))
        need = partial(memory_need, program, files, env=first.env, supervisor=supervisor)
        if task == "chat" and not memory:
            # Within an equal part of the memory, so that a larger cache seldom makes models take turns.
            part = min(mib(device.memory_gb) for device in usable.values()) / model_count
            options = tuned_options(program, options, part, lambda each: need(each).mib)
        command = [str(program), *options, "--host", "{host}", "--port", "{port}"]
        command += ["--slot-save-path", "{state_dir}"]
        # Include the file's size and time, so that replaced weights start a new engine.
        weights = os.stat(files.weights[0])
        identity = [options, weights.st_size, weights.st_mtime_ns]
        if not memory:
            memory, on_gpu = need(options)
    if not declared:
        usable, memory = _found_place(model, usable, int(memory or 0), on_gpu)
    engines = []
    for device, settings in usable.items():
        if (memory or 0) <= (room := mib(settings.memory_gb)):
            place = [*([device, settings.env] if declared else ()), *([model.port] if model.port else ())]
            id = hashlib.sha256(msgspec.json.encode(identity + place)).hexdigest()[:ENGINE_ID_LENGTH]
            engines.append(Engine(id, name, model, device, int(memory or room), command, task))
    anywhere = {each: declared[each] for each in model.devices or declared} or usable
    if all((memory or 0) > mib(device.memory_gb) for device in anywhere.values()):
        have = ", ".join(f"{each} has {device.memory_gb:.3g} GB" for each, device in anywhere.items())
        advice = " Lower its `slots` or `context`, or set its `memory_gb`." if not model.memory_gb else ""
        raise SetupError(f"{name} can never fit: it needs {(memory or 0) / 1024:.3g} GB, and {have}.{advice}")
    return engines


def _found_place(
    model: ModelConfig, found: Mapping[str, DeviceConfig], memory: int, on_gpu: bool | None
) -> tuple[dict[str, DeviceConfig], int]:
    """Its one device among those that were found, and what it takes of that."""
    gpu, ram = found.get(hardware.GPU), found[hardware.RAM]
    if not gpu or on_gpu is False or model.gpu_layers == 0:
        return {hardware.RAM: ram}, memory
    # llama-server keeps in RAM the layers that the GPUs have no room for.
    if model.source and memory <= mib(gpu.memory_gb + ram.memory_gb):
        memory = min(memory, mib(gpu.memory_gb))
    return {hardware.GPU: gpu}, memory


def _check_ports(engines: list[Engine], plan: Plan) -> None:
    ports = {each.model.port: each for each in plan.engines.values()}
    for engine in engines:
        other = ports.setdefault(engine.model.port, engine)
        if engine.model.port and other.id != engine.id:
            raise SetupError(f"Port {engine.model.port} is already that of {other.name} on {other.device}.")
