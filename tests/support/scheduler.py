"""The fair queue driven step by step on a real Redis, with no web process, worker or engine."""

import itertools
import secrets
from unittest import mock

import msgspec
import pytest

from llm_server.config import ServerConfig
from llm_server.generation import Call, EngineInfo, Usage, Work
from llm_server.scheduler import cancellation, leases
from llm_server.scheduler.admission import Admission, admit, raise_if_refused
from llm_server.scheduler.backends import read_backends, report_up
from llm_server.scheduler.job import Job, Offer
from llm_server.scheduler.journal import Progress
from llm_server.scheduler.payload import VERSION, JobPayload
from llm_server.store.connection import connect
from llm_server.store.pieces import PIECE_BYTES
from llm_server.store.scripts import Blob
from llm_server.usage.ledger import LedgerEntry
from tests.support.gateway import leftovers

WEB = "0" * 16
NO_LIMITS = dict.fromkeys(["per_minute", "per_day", "max_running"], 0)


class Scheduler:
    def __init__(self, redis_url, **slots):
        """`slots`: how many each backend has."""
        self.store = connect(ServerConfig(redis_url=redis_url, redis_prefix=f"s{secrets.token_hex(4)}:"))
        self.redis, self.names, self.slots = self.store.redis, self.store.names, slots
        self.jobs = {}
        self._numbers = itertools.count()
        self.redis.hset(self.names.routes, "m", ",".join(slots))
        self.redis.zadd(self.names.routed, {"m": "+inf"})
        for backend, count in slots.items():
            report_up(self.store, backend, "worker", EngineInfo("llama.cpp", count, 4096, "weights"))
            self.redis.hset(self.names.backend + backend, "up_until", 2**50)

    def submit(
        self,
        account,
        stream=False,
        read=False,
        max_waiting=0,
        max_queue=10**6,
        max_wait=10**7,
        max_queued_bytes=10**9,
        text="",
        payload=None,
        **fields,
    ):
        """Returns what admit does. `fields` are the Job's."""
        number = next(self._numbers)
        needed = fields.pop("needed", None)  # if that is less than it reserves
        usual = NO_LIMITS | {
            "id": f"job{number}", "request": f"req{number}", "key": "", "model": "m", "pool": "m",
            "unfit": "",
            "prefixes": "", "prompt": 10, "output": 10, "reserved": 20, "priority": 0, "weight": 1,
            "slack": 2048,
        }  # fmt: skip
        job = Job(account=account, **usual | fields)
        limits = {"max_waiting": max_waiting, "max_queue": max_queue, "max_wait": max_wait}
        admission = Admission(
            job=job,
            needed_tokens=needed or job.reserved,
            read_cache=read,
            max_queued_bytes=max_queued_bytes,
            **limits,
        )
        payload = payload or JobPayload(
            VERSION, Work((Call(prompt=text),)), "m", account, "scope", (), job.prompt
        )
        admitted = admit(self.store, admission, payload, WEB, stream=stream)
        raise_if_refused(admitted, admission)
        self.jobs[job.id] = self.last = job
        return admitted

    def begin_upload(self, account):
        """A large request whose web process stops after the first piece of its payload. Returns its job."""
        call, pieces = self.store.call, []

        def stopping(script, **args):
            if "piece" in args and pieces:
                raise InterruptedError
            pieces.extend(args.keys() & {"piece"})
            self.last = args["admission"].job if "admission" in args else self.last
            return call(script, **args)

        with mock.patch.object(self.store, "call", stopping), pytest.raises(InterruptedError):
            self.submit(account, text="x" * PIECE_BYTES)
        return self.last

    def lose_web(self):
        self.redis.zadd(self.names.webs, {WEB: 0})
        cancellation.sweep(self.store)

    def start(self):
        """Claim every job that has been given a slot. Returns (lease, job, backend) for each."""
        started = []
        for backend in self.slots:
            while self.redis.llen(self.names.rq_queue + backend):
                claims = leases.take(self.store, backend, secrets.token_hex(8), 3, 1)
                started += [(claim.lease, self.jobs[claim.root], backend) for claim in claims]
        return started

    def finish(self, lease, slot_cache="", **outcome):
        job = self.jobs[lease.job.partition("-")[0]]
        usual = {"prompt": job.prompt, "completion": job.output, "cached": 0}
        outcome = leases.Outcome(slot_cache=slot_cache, **usual | outcome)
        ending = leases.Ending(lease.job, lease.fencing_token, outcome, Blob(b"[]"), Blob(b"[]"))
        leases.finish(self.store, [ending])

    def offer(self, running, kind="inside", long_turn=False, written=100, choices_left=1):
        """Offer to pause these leases' jobs. Returns those that the scheduler wants paused."""
        report = leases.Report(10, written, 0, Offer(kind, long_turn, choices_left))
        renewals = [leases.Renewal(lease.job, lease.fencing_token, report) for lease in running]
        orders = leases.renew(self.store, leases.WorkerRecord("worker", "", 0, 0, 0, False), renewals)
        return [lease for lease in running if lease.fencing_token in orders.pause]

    def pause(self, lease, written=100, **outcome):
        leases.append(self.store, lease, None, msgspec.json.encode(Progress(0, Usage(), 0, 0, 0, [])))
        self.finish(lease, completion=written, paused=True, **outcome)

    def serve(self, count=None):
        """Run jobs one after another until none is left, or `count` have run. Returns them."""
        served, running = [], []
        while len(served) != count and (running := running + self.start()):
            lease, job, _ = running.pop(0)
            self.finish(lease)
            served.append(job)
        return served

    def state(self, backend):
        return read_backends(self.store, [backend])[backend].state

    def leave(self, request):
        cancellation.leave(self.store, WEB, [request])

    def expire(self, lease):
        self.redis.zadd(self.names.leases, {lease.job: 0}, xx=True)
        cancellation.sweep(self.store)

    def ledger(self):
        return [
            msgspec.json.decode(each, type=LedgerEntry)
            for each in self.redis.lrange(self.names.ledger, 0, -1)
        ]

    def leftovers(self):
        return leftovers(self.store, self.slots)
