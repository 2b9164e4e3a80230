from concurrent.futures import ThreadPoolExecutor

from tests.support.parts import wait_until


def test_queue_shows_who_runs_and_waits_and_either_can_be_cancelled(gateway, admin):
    name = gateway.accounts.find(gateway.key)[0].account
    gateway.engine.hold()
    with ThreadPoolExecutor(4) as pool:
        try:
            replies = [pool.submit(gateway.chat, f"private words {number}") for number in range(4)]
            wait_until(lambda: gateway.waiting() == gateway.engine.running == 2)
            queue = admin.get("queue")
            assert queue["accounts"] == [{"account": name, "running": 2, "waiting": 2}]
            assert {job["slot"] for job in admin.get("backends")["running"]} == {0, 1}
            assert len(admin.get("queue", limit=1)["waiting"]) == 1
            wait_until(lambda: admin.get("stats", span="5m")["series"][-1]["waiting"] == 2)
            doomed = [queue["waiting"][0], queue["running"][0]]
            for job in doomed:
                assert admin.call("DELETE", f"queue/{job['id']}").json() == {"cancelled": 1}
        finally:
            gateway.engine.release()
    statuses = {reply.result().headers["x-request-id"]: reply.result().status_code for reply in replies}
    assert [statuses.pop(job["request"]) for job in doomed] == [410, 410]
    assert list(statuses.values()) == [200, 200]
    assert admin.actions() == [("cancel_request", job["request"]) for job in doomed]
    assert "private" not in str([queue, admin.get("requests")])


def test_slot_of_a_flooders_cancelled_job_goes_to_the_account_that_waits(gateway, admin):
    gateway.engine.hold(after=1)
    streams = [gateway.chat(stream=True) for _ in range(6)]
    wait_until(lambda: gateway.engine.running == 2)
    streams.append(gateway.chat("Another's", key=gateway.new_key(), stream=True))
    assert admin.call("DELETE", f"queue/{admin.get('queue')['running'][0]['id']}").ok
    wait_until(lambda: len(gateway.engine.requests) == 3)
    assert "Another's" in gateway.engine.requests[2].prompt
    for stream in streams:
        stream.close()


def test_drained_backend_gets_no_jobs_and_a_dead_one_shows_its_error(start_gateway, operator_of):
    gateway = start_gateway({"pace": 0.01}, {})
    admin, (first, second) = operator_of(gateway), gateway.engines
    one, other = admin.get("backends")["backends"]
    assert admin.get("stats")["problems"] == []

    admin.call("POST", f"backends/{other['id']}/drain")
    assert all(gateway.chat(f"Hi {number}").ok for number in range(3))
    assert (len(first.requests), len(second.requests)) == (3, 0)
    view = admin.get("backends")
    assert [each["state"] for each in view["backends"]] == ["up", "drained"]
    assert 0 < view["backends"][0]["completion_tokens_per_second"] < 10_000
    assert [worker["pid"] for worker in view["workers"]] == [gateway.workers[0].pid]

    admin.call("POST", f"backends/{other['id']}/resume")
    first.stop()
    (problem,) = wait_until(lambda: admin.get("stats")["problems"])
    assert problem.startswith(f"{one['url']} is down: ") and admin.get("backends")["backends"][0]["cause"]
    assert gateway.chat().ok and len(second.requests) == 1
    assert admin.actions() == [("drain_backend", other["url"]), ("resume_backend", other["url"])]


def test_recent_requests_can_be_searched(gateway, admin):
    good, bad = gateway.chat(), gateway.chat(model="none-such")
    (found,) = admin.get("requests", search=good.headers["x-request-id"])["requests"]
    assert (found["status"], found["completion_tokens"]) == (200, good.json()["usage"]["completion_tokens"])
    (failed,) = admin.get("requests", search=found["key"], errors="true")["requests"]
    assert (failed["request"], failed["code"]) == (bad.headers["x-request-id"], "model_not_found")


def test_cleared_reply_is_generated_again(gateway, admin):
    assert [gateway.chat(temperature=0).headers["x-cache"] for _ in range(2)] == ["miss", "hit"]
    before = admin.get("caches")
    assert before["response"]["bytes"] > 0 and before["savings"]["response"]["hit_rate"] > 0
    assert admin.call("DELETE", "caches/response").json() == {"cleared": before["response"]["entries"]}
    assert gateway.chat(temperature=0).headers["x-cache"] == "miss"


def test_clearing_document_states_keeps_the_documents(start_gateway, operator_of, tmp_path):
    gateway = start_gateway({"state_dir": tmp_path, "slots": 1})
    admin = operator_of(gateway)
    documents = [{"text": "The valve opens to the left. " * 80}]
    assert gateway.post("/v1/document-caches", {"name": "pumps", "model": "chat", "documents": documents}).ok
    wait_until(lambda: admin.get("caches")["document"]["entries"] == 1)
    assert admin.call("DELETE", "caches/saved").json() == {"cleared": 0}
    assert admin.call("DELETE", "caches/document").json() == {"cleared": 1}
    after = admin.get("caches")["document"]
    assert (after["entries"], after["bytes"], after["caches"]) == (0, 0, 1)
    assert gateway.chat("Which way?", model="chat@pumps").ok
    assert "valve opens" in gateway.engine.requests[-1].prompt
