"""The fair queue driven step by step on a real Redis, with no web process, worker or engine."""

import itertools
import secrets

import msgspec

from llm_server.config import ServerConfig, TierConfig
from llm_server.generation import EngineInfo, Work
from llm_server.store import leases
from llm_server.store.accounts import Account
from llm_server.store.admission import Admission, admit
from llm_server.store.callers import Caller
from llm_server.store.connection import connect
from llm_server.store.health import report_up
from llm_server.store.ledger import Entry
from llm_server.store.orders import VERSION, Order
from tests.support.gateway import leftovers

WEB = "0" * 16
NO_LIMITS = dict.fromkeys(["per_minute", "per_day", "max_running", "max_waiting"], 0)


class Scheduler:
    def __init__(self, redis_url, **slots):
        """`slots`: how many each backend has."""
        self.store = connect(ServerConfig(redis_url=redis_url, redis_prefix=f"s{secrets.token_hex(4)}:"))
        self.redis, self.names, self.slots = self.store.redis, self.store.names, slots
        self.admissions = {}
        self._numbers = itertools.count()
        self.redis.hset(self.names.routes, "m", ",".join(slots))
        self.redis.zadd(self.names.routed, {"m": "+inf"})
        for backend, count in slots.items():
            report_up(self.store, backend, "worker", EngineInfo("llama.cpp", count, 4096, "weights"))
            self.redis.hset(self.names.backend + backend, "up_until", 2**50)

    def submit(self, account, stream=False, **terms):
        """Returns what admit does. Terms are an Admission's fields."""
        number = next(self._numbers)
        usual = NO_LIMITS | {
            "id": f"job{number}", "request": f"req{number}", "key": "", "model": "m", "pool": "m",
            "unfit": "",
            "prefixes": "", "prompt": 10, "output": 10, "reserved": 20, "priority": 0, "weight": 1,
            "slack": 2048, "max_queue": 10**6, "max_wait": 10**7,
        }  # fmt: skip
        admission = Admission(account=account, **usual | terms)
        order = Order(VERSION, Work(()), "m", account, "scope", (), admission.prompt)
        admitted = admit(
            self.store, admission, order, WEB, Caller(Account(account), TierConfig()), stream=stream
        )
        self.admissions[admission.id] = self.last = admission
        return admitted

    def start(self):
        """Claim every job that has been given a slot. Returns (lease, admission, backend) for each."""
        started = []
        for backend in self.slots:
            while self.redis.llen(self.names.queue + backend):
                claims = leases.take(self.store, backend, secrets.token_hex(8), 3, 1)
                started += [(claim.lease, self.admissions[claim.lease.job], backend) for claim in claims]
        return started

    def finish(self, lease, hold="", **outcome):
        job = self.admissions[lease.job]
        usual = {"prompt": job.prompt, "completion": job.output, "cached": 0}
        ending = leases.Ending(lease, leases.Outcome(hold=hold, **usual | outcome), b"[]", b"[]")
        leases.finish(self.store, [ending])

    def serve(self, count=None):
        """Run jobs one after another until none is left, or `count` have run. Returns their admissions."""
        served, running = [], []
        while len(served) != count and (running := running + self.start()):
            lease, admission, _ = running.pop(0)
            self.finish(lease)
            served.append(admission)
        return served

    def leave(self, request):
        self.store.run("leave", WEB, request)

    def expire(self, lease):
        self.redis.zadd(self.names.leases, {lease.job: 0}, xx=True)
        self.store.run("sweep")

    def ledger(self):
        return [msgspec.json.decode(each, type=Entry) for each in self.redis.lrange(self.names.ledger, 0, -1)]

    def leftovers(self):
        return leftovers(self.store, self.slots)
