"""Requests that need a cold model's engine before they can be prepared, or answered.

A prompt is written from what its engine has said of itself, which Redis keeps while the model is cold. For a
model that has never run, an empty job waits in the fair queue instead. It earns the load like any other job,
and ends as soon as it has a slot.
"""

from msgspec import structs

from llm_server.accounts.callers import Caller
from llm_server.config import Config
from llm_server.generation import Call, Request, Work
from llm_server.pipeline.admission import Delivery, admission_for
from llm_server.pipeline.catalog import Model
from llm_server.pipeline.resolving import Resolved
from llm_server.prompt.prepare import Prepared
from llm_server.scheduler.admission import Admission
from llm_server.scheduler.payload import JobPayload


def empty_job(
    model: Model, request: Request, caller: Caller, delivery: Delivery, config: Config
) -> tuple[Admission, JobPayload]:
    """It waits with the share, priority and patience of `request`, and reserves no tokens."""
    resolved = Resolved(Request(request.model, user=request.user), model)
    uncached = structs.replace(delivery, read_cache=False, write_cache=False)
    admission, payload = admission_for(resolved, Prepared(Work((Call(),)), 0, 0, 0), caller, uncached, config)
    admission.job.unpausable = False
    return admission, structs.replace(payload, work=Work(()))
