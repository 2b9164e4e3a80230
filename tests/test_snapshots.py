"""What an earlier release stored must open whole. If this fails, change the code and not the snapshot."""

import json
from datetime import UTC, date, datetime

import pytest

from llm_server.accounts.joining import Joining
from llm_server.accounts.purge import purge
from llm_server.accounts.teams import Teams
from tests.support import people_snapshot
from tests.support.gateway import sse_data
from tests.support.snapshot import FOLDER, SETTINGS, command, load, reading
from tests.support.stored import CHAT, batch_when, respond, response_when, results_of, text_of

CACHES = "/v1/document-caches"


def as_then(now, then):
    """`now` without the fields that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: as_then(value, then[name]) for name, value in now.items() if name in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return now


@pytest.mark.parametrize("release", ["0.1.0"])
def test_all_that_a_release_stored_opens_whole(start_gateway, release):
    snapshot = json.loads((FOLDER / f"{release}.json").read_text())
    gateway = start_gateway({"has_tools": True, "reply": "After."}, **SETTINGS)
    gateway.engine.hold()  # so that the unfinished work changes no figure before it has been read
    load(gateway, snapshot)
    try:
        reads_as_it_did(gateway, snapshot)
    finally:
        gateway.engine.release()

    gateway.key = snapshot["keys"]["busy"]
    unfinished_work_goes_on(gateway, snapshot["ids"])
    gateway.key = snapshot["keys"]["user"]
    documents_can_be_used(gateway, snapshot["readings"]["user"][f"{CACHES}/handbook/export"])
    responses_and_files_can_be_used(gateway, snapshot["ids"])
    keys_keep_their_rights(gateway, snapshot["keys"])


def reads_as_it_did(gateway, snapshot):
    keys = snapshot["keys"]
    for label, readings in snapshot["readings"].items():
        for path, then in readings.items():
            assert as_then(reading(gateway, keys[label], path), then) == then, path
    totals = reading(gateway, keys["admin"], "/admin/api/stats")["totals"]
    assert as_then(totals, snapshot["totals"]) == snapshot["totals"]
    listed = {key["id"]: key for key in json.loads(command(gateway, "keys", "list", "--json"))}
    for then in snapshot["keys list"]:
        assert as_then(listed[then["id"]], then) == then


def unfinished_work_goes_on(gateway, ids):
    results = results_of(gateway, batch_when(gateway, {"id": ids["unfinished batch"]}))
    texts = [line["response"]["body"]["choices"][0]["message"]["content"] for line in results.values()]
    assert texts == ["Before.", "After."]
    assert text_of(response_when(gateway, ids["unfinished response"], "completed", "failed")) == "After."
    assert any("Still there?" in seen.prompt for seen in gateway.engine.requests)


def documents_can_be_used(gateway, export):
    assert gateway.post(CACHES, export | {"name": "copy"}).ok
    more = [{"text": "Desks are shared.", "metadata": {"year": year}} for year in (2025, 2026)]
    for name in ("handbook", "copy"):
        added = gateway.post(f"{CACHES}/{name}/documents", {"documents": more}).json()
        assert (added["document_count"], added["filtered"]) == (2, 1)
        assert gateway.post(f"{CACHES}/{name}/query", {"query": "How much leave?"}).ok
        for text in ("Be brief.", "Staff get 25 days. 假期", "Desks are shared."):
            assert text in gateway.engine.requests[-1].prompt


def responses_and_files_can_be_used(gateway, ids):
    respond(gateway, "Thanks.", previous_response_id=ids["chained"])
    for text in ("Is it cold in Tromsø?", "weather", "Minus nine", "Yes, it is."):
        assert text in json.dumps(gateway.engine.requests[-1].body["messages"], ensure_ascii=False)
    *events, last = sse_data(gateway.get(f"/v1/responses/{ids['background']}?stream=true", stream=True))
    assert "".join(event.get("delta", "") for event in events) == text_of(last["response"]) == "Yes, it is."
    batch = gateway.post("/v1/batches", {"input_file_id": ids["input"], "endpoint": CHAT}).json()
    assert list(results_of(gateway, batch_when(gateway, batch))) == ["good"]


def keys_keep_their_rights(gateway, keys):
    assert gateway.chat(key=keys["expired"]).status_code == 401
    for label, status in (("user", 403), ("read-only", 403), ("admin", 200)):
        assert gateway.request("DELETE", "/admin/api/caches/response", key=keys[label]).status_code == status
    (found,) = reading(gateway, keys["admin"], "/admin/api/keys?search=zo")["accounts"]
    assert (found["name"], found["tier"], found["key_count"]) == ("Zoë", "staff", 2)


def test_stored_people_and_teams_open_whole(start_gateway):
    snapshot = json.loads((FOLDER / "people.json").read_text())
    gateway = start_gateway(**people_snapshot.SETTINGS)
    purge(gateway.store, gateway.config, "tester")
    load(gateway, snapshot)
    keys, links, ann = snapshot["keys"], snapshot["links"], people_snapshot.ANN
    for path, then in snapshot["readings"].items():
        assert as_then(reading(gateway, keys["admin"], path), then) == then, path

    month = datetime.now(UTC).date().replace(day=1) - date(1970, 1, 1)
    gateway.store.redis.hset(gateway.store.names.team_tokens + "vision", "month", month.days)
    teams = Teams(gateway.store)
    (team,) = teams.listings(teams.list())
    assert (team.weight, team.budget, team.members, team.used) == (2.5, 10**9, 5, snapshot["team tokens"])

    assert gateway.get("/stats/me", key=keys["frontend"], headers=ann).json()["total"]["requests"] == 1
    assert gateway.chat(key=keys["frontend"], headers=ann, model="chat@handbook").ok
    assert "Staff get 25 days." in gateway.engine.requests[-1].prompt
    assert gateway.chat(key=keys["admin"], model="chat@handbook").status_code == 404
    assert [gateway.chat(key=keys[label]).status_code for label in ("own", "imported")] == [200, 403]

    joining = Joining(gateway.store, gateway.config)
    assert joining.by_link(links["sign-in"]).account.name == snapshot["ids"]["invited"]
    kim = joining.by_provider(gateway.config.auth.oidc, people_snapshot.KIM).account
    assert (kim.name, kim.state) == ("kim@example.org", "pending")
    last_two = [{"invitation": links["invitation"], "name": name} for name in ("Bo", "Cy")]
    assert [gateway.post("/account/api/join", each, key="").status_code for each in last_two] == [200, 410]
