from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.responses import ResponseItemList

from llm_server.records.responses import Responses
from tests.support.gateway import Gateway
from tests.support.parts import wait_until
from tests.support.scripted import ScriptedEngine
from tests.support.stored import ok, refused, respond, send, stored_keys, upload


def said(gateway):
    return [message["content"] for message in gateway.engine.requests[-1].body["messages"]]


def exists(gateway, response):
    return gateway.get(f"/v1/responses/{response['id']}").status_code == 200


@pytest.fixture(scope="module")
def tight(tmp_path_factory, redis_url):
    settings = {
        "auth": {"anonymous_tier": "default"},
        "storage": {"max_responses": 3, "max_response_bytes": 20_000},
    }
    with (
        ScriptedEngine(context=32768) as engine,
        Gateway(tmp_path_factory.mktemp("tight"), redis_url, [engine], **settings) as gateway,
    ):
        yield gateway


def test_chain_carries_items_but_not_instructions(gateway):
    gateway.engine.reply = "Yes"
    first = respond(gateway, "One", instructions="Old rules")
    second = respond(gateway, "Two", previous_response_id=first["id"])
    respond(gateway, "Three", previous_response_id=second["id"], instructions="New rules")
    assert said(gateway) == ["New rules", "One", "Yes", "Two", "Yes", "Three"]


def test_chain_takes_linear_room_outlives_its_ancestors_and_goes_with_its_last_response(gateway):
    account = "chains"
    gateway.key, gateway.engine.reply = gateway.new_key(account), "Yes"
    redis, sizes = gateway.store.redis, gateway.store.names.response_sizes + account
    ids, totals = [None], [0]
    for number in range(20):
        ids.append(send(gateway, f"{number:03}", previous_response_id=ids[-1]).json()["id"])
        totals.append(int(redis.hget(sizes, "bytes")))
    assert totals[-1] - totals[-2] < 1.1 * totals[1]
    for id in ids[1:-1]:
        gateway.request("DELETE", f"/v1/responses/{id}")
    assert refused(send(gateway, previous_response_id=ids[1]), 404)["code"] == "previous_response_not_found"
    respond(gateway, "Last", previous_response_id=ids[-1], store=False)
    assert said(gateway)[:-1:2] == [f"{number:03}" for number in range(20)]
    gateway.request("DELETE", f"/v1/responses/{ids[-1]}")
    assert not redis.exists(sizes, *[gateway.store.names.response + id for id in ids[1:]])


def test_chain_longer_than_redis_reads_at_once_is_read_whole(gateway):
    gateway.new_key("long chain")
    store, last = Responses(gateway.store, gateway.config), ""
    for number in range(0, 420, 2):
        id = store.new_id()
        assert store.save("long chain", id, last, input=b"%d" % number, output=b"%d" % (number + 1))
        last = id
    assert [int(items) for items in store.chain(last)] == list(reversed(range(420)))


def test_response_keeps_its_conversation_if_the_previous_is_deleted_while_it_runs(gateway):
    gateway.engine.reply = "Yes"
    first = respond(gateway, "One")
    gateway.engine.hold()
    with ThreadPoolExecutor() as pool:
        second = pool.submit(respond, gateway, "Two", previous_response_id=first["id"])
        wait_until(lambda: gateway.engine.running)
        gateway.request("DELETE", f"/v1/responses/{first['id']}")
        gateway.engine.release()
    respond(gateway, "Three", previous_response_id=second.result()["id"])
    assert said(gateway) == ["One", "Yes", "Two", "Yes", "Three"]


def test_input_items_are_listed_in_pages_and_can_be_referred_to(gateway, client):
    gateway.engine.reply = "Yes"
    items = [
        {"role": "user", "content": "Zero", "id": "same"},
        {"role": "assistant", "content": "One", "id": "same"},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Four"},
        {"role": "user", "content": "Five"},
    ]
    first = respond(gateway, items)
    listed = ok(ResponseItemList, gateway.get(f"/v1/responses/{first['id']}/input_items"))["data"]
    paged = client.responses.input_items.list(first["id"], limit=2, order="asc")
    assert [item.id for item in paged] == [item["id"] for item in reversed(listed)]
    assert len({item["id"] for item in listed}) == len(items)

    references = [{"id": listed[0]["id"]}, {"type": "item_reference", "id": first["output"][0]["id"]}]
    respond(gateway, [*references, {"role": "user", "content": "Six"}])
    assert said(gateway) == ["Five", "Yes", "Six"]
    assert refused(send(gateway, references, key=gateway.new_key()), 404)["param"] == "input[1]"

    # Another account's items are as good as gone, and history that is gone blocks no conversation.
    lost = [references[0], {"id": "rs_elsewhere"}, references[1], {"role": "user", "content": "Six"}]
    respond(gateway, lost, key=gateway.new_key())
    assert said(gateway) == ["[item omitted: it is not stored]"] * 2 + ["Six"]


def test_response_belongs_to_its_account(gateway):
    mine, mine_too, other = gateway.new_key("owner"), gateway.new_key("owner"), gateway.new_key()
    id = respond(gateway, key=mine, background=True)["id"]
    for method, path in (("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")):
        refused(gateway.request(method, f"/v1/responses/{id}{path}", key=other), 404)
    refused(send(gateway, key=other, previous_response_id=id), 404)
    assert gateway.get(f"/v1/responses/{id}", key=mine_too).json()["id"] == id


def test_unstored_and_deleted_responses_are_not_found(client):
    unstored = client.responses.create(model="chat", input="Hi", store=False)
    deleted = client.responses.create(model="chat", input="Hi")
    assert client.responses.retrieve(deleted.id) == deleted
    client.responses.delete(deleted.id)
    for response in (unstored, deleted):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(response.id)


def test_caller_without_a_key_gets_responses_but_no_storage(tight):
    before = set(stored_keys(tight))
    assert respond(tight, key="")["store"] is False
    for fields in ({"store": True}, {"background": True}, {"previous_response_id": "resp_1"}):
        refused(send(tight, key="", **fields), 401)
    refused(upload(tight, b"{}", key=""), 401)
    assert set(stored_keys(tight)) <= before


def test_full_quota_drops_the_oldest_and_refuses_only_what_can_never_fit(tight):
    tight.key = tight.new_key()
    responses = [respond(tight) for _ in range(4)]
    assert [exists(tight, each) for each in responses] == [False, True, True, True]
    large = [respond(tight, "word " * 2400) for _ in range(2)]
    assert [exists(tight, each) for each in large] == [False, True]
    error = refused(send(tight, "word " * 2400, previous_response_id=large[1]["id"]), 413)
    assert "max_response_bytes" in error["message"]
    assert respond(tight, "word " * 5000, store=False)["status"] == "completed"


def test_unfinished_background_responses_are_never_dropped_for_room(tight):
    tight.key = tight.new_key()
    tight.engine.hold()
    try:
        responses = [respond(tight, background=True) for _ in range(3)]
        assert refused(send(tight, background=True), 429)["code"] == "storage_quota_exceeded"
        assert all(exists(tight, each) for each in responses)
        wait_until(lambda: tight.waiting() == 1)
    finally:
        tight.engine.release()


def test_responses_expire_and_leave_nothing_behind(tight, start_gateway):
    gateway = start_gateway(storage=tight.settings["storage"] | {"response_ttl_seconds": 3})
    for fields in ({}, {}, {"background": True}):  # so that some are dropped for room first
        respond(gateway, **fields)
    second = respond(gateway, previous_response_id=respond(gateway)["id"])
    wait_until(lambda: not stored_keys(gateway))
    assert not exists(gateway, second)
