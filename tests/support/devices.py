"""The scheduler of devices on a clock that the test moves, with a launcher and a worker that are pretended.

Each step of a tenth of a second also checks what must always hold: no device holds more than its memory,
a job starts only on an engine that has loaded, and no engine is told to stop while it has a job.
"""

from dataclasses import dataclass, field

from llm_server.generation import EngineInfo
from llm_server.scheduler import cancellation, devices
from llm_server.scheduler.backends import report_up
from llm_server.scheduler.devices import Ended, Entry
from llm_server.scheduler.failures import Failure
from tests.support.clock import Clock
from tests.support.scheduler import Scheduler

STEP = 0.1
SLOTS = 2
TOKENS_A_SECOND = 50


@dataclass
class Model:
    memory: int = 10
    load_seconds: float = 1
    devices: tuple = ("gpu0",)
    fails: bool = False  # at the end of its load
    entry: dict = field(default_factory=dict)  # more fields of its Entry


@dataclass
class Engine:
    model: str
    device: str
    load: int
    started: float
    is_ready: bool = False
    served: int = 0


@dataclass
class Asked:
    id: str
    request: str
    account: str
    model: str
    at: float
    seconds: float
    pausable: bool
    estimate: float
    ran: float = 0
    began: float | None = None
    ended: float | None = None
    places: list = field(default_factory=list)  # the device of each attempt

    @property
    def wait(self):
        return self.began - self.at


class Lab(Scheduler):
    """`memory` is by device. Each device has a launcher of its own, of the same name."""

    def __init__(self, redis_url, monkeypatch, models, memory=None):
        super().__init__(redis_url)
        self.clock = Clock(monkeypatch, self.redis)
        self.models, self.memory = models, memory or {"gpu0": 10}
        self.now = self.loading_seconds = 0.0
        self.asked, self.engines, self.loads, self.floods = {}, {}, [], []
        self._running, self._steps = {}, 0
        self._places = {f"{d}x{name}x": (name, d) for name, model in models.items() for d in model.devices}
        self._ended = {device: [] for device in self.memory}
        self.slots = dict.fromkeys(self._places, SLOTS)
        for name in models:
            route = [id for id, (model, _) in self._places.items() if model == name]
            self.redis.hset(self.names.routes, name, ",".join(route))
        for device in self.memory:
            self.register(device)

    def register(self, device):
        entries = [
            Entry(id, name, device, self.models[name].memory, **self.models[name].entry)
            for id, (name, place) in self._places.items()
            if place == device
        ]
        devices.register(self.store, device, {device: self.memory[device]}, entries)

    def ask(self, account, model, seconds=0.5, pausable=True, **fields):
        tokens = round(seconds * TOKENS_A_SECOND)
        estimate = self.submit(account, model=model, output=tokens, **fields).wait_ms / 1000
        job = self.last
        self.asked[job.id] = Asked(job.id, job.request, account, model, self.now, seconds, pausable, estimate)
        return self.asked[job.id]

    def flood(self, account, model, at_once=6, **options):
        """From now on, keep so many requests in the system."""
        self.floods.append((account, model, at_once, options, []))

    def operate(self, model, action):
        ids = [id for id, (name, _) in self._places.items() if name == model]
        return devices.operate(self.store, ids, action)

    def phases(self, model):
        return [each.phase for each in devices.read_residents(self.store).values() if each.engine == model]

    def loaded(self):
        return sorted(engine.model for engine in self.engines.values() if engine.is_ready)

    def is_busy(self, device):
        """Whether it runs a job or loads a model."""
        working = {backend for _, backend in self._running.values()}
        own = {id: engine for id, engine in self.engines.items() if engine.device == device}
        return any(id in working or not engine.is_ready for id, engine in own.items())

    def outcome(self, asked):
        """Its entry in the ledger, once it has ended."""
        return next((entry for entry in self.ledger() if entry.request == asked.request), None)

    def crash(self, id):
        for job, (lease, backend) in list(self._running.items()):
            if backend == id:
                del self._running[job]
                self.finish(lease, failure=Failure(502, "engine_error", "It has gone."), fault="down")
        self._end(id, "It was killed.")

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self.step()

    def run_until(self, condition, seconds=120):
        deadline = self.now + seconds
        while not condition():
            assert self.now < deadline, f"not true after {seconds} s"
            self.step()

    def step(self):
        self._steps += 1
        self.now = round(self._steps * STEP, 3)
        self.clock.advance(STEP)
        self._work()
        for account, model, at_once, options, sent in self.floods:
            sent[:] = [each for each in sent if each.ended is None]
            sent += [self.ask(account, model, **options) for _ in range(at_once - len(sent))]
        for device in self.memory:
            self._obey(device)
        if self._steps % 10 == 0:
            self.redis.zadd(self.names.routed, dict.fromkeys(self.models, "+inf"))
            cancellation.sweep(self.store)
        for lease, job, backend in self._start_leased():
            engine, asked = self.engines[backend], self.asked[job.id]
            assert engine.is_ready
            engine.served += 1
            asked.began = self.now if asked.began is None else asked.began
            asked.places.append(engine.device)
            self._running[job.id] = lease, backend

    def _start_leased(self):
        queues = [self.names.rq_queue + id for id in self.slots]
        return self.start() if self.redis.exists(*queues) else []

    def _work(self):
        for id, (lease, _) in list(self._running.items()):
            asked = self.asked[id]
            asked.ran += STEP
            written = round(asked.ran * TOKENS_A_SECOND)
            if asked.ran >= asked.seconds - 1e-6:
                asked.ended = self.now
                self.finish(lease)
            elif self._steps % 3 == 0 and self.offer(
                [lease], "inside" if asked.pausable else "restart", written=written
            ):
                self.pause(lease, written)
            else:
                continue
            del self._running[id]

    def _obey(self, device):
        ended, self._ended[device] = self._ended[device], []
        for id, order in devices.step(self.store, device, ended).residents.items():
            name = self._places[id][0]
            if order.phase == "loading" and id not in self.engines:
                self.engines[id] = Engine(name, device, order.load, self.now)
                self.loads.append(self.engines[id])
            elif order.phase == "stopping" and id in self.engines:
                assert id not in [backend for _, backend in self._running.values()], "it is busy"
                self._end(id, "")
        own = {id: engine for id, engine in self.engines.items() if engine.device == device}
        assert sum(self.models[engine.model].memory for engine in own.values()) <= self.memory[device]
        for id, engine in own.items():
            model = self.models[engine.model]
            is_due = not engine.is_ready and self.now - engine.started >= model.load_seconds - 1e-6
            if is_due and model.fails:
                self._end(id, "Out of memory.")
            elif is_due or (engine.is_ready and self._steps % 20 == 0):
                engine.is_ready = True
                report_up(self.store, id, "worker", EngineInfo("llama.cpp", SLOTS, 4096, id), engine.load)
        self.loading_seconds += STEP * any(not engine.is_ready for engine in own.values())

    def _end(self, id, cause):
        engine = self.engines.pop(id)
        self._ended[engine.device].append(Ended(id, engine.load, cause, cause))
