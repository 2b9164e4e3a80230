import http.client
import os
import random
from contextlib import closing

import openai
import pytest
from openai.types import FileDeleted, FileObject

from llm_server.accounts.purge import purge
from llm_server.records.batches import Batches
from llm_server.records.disk import remove_orphans
from tests.support.parts import wait_until
from tests.support.stored import (
    CHAT,
    batch_when,
    chat_line,
    ok,
    refused,
    respond,
    results_of,
    start_batch,
    stored_keys,
    upload,
)


def on_disk(gateway):
    return set(os.listdir(folder)) if (folder := gateway.config.server.files_path).exists() else set()


def begin_upload(gateway, length):
    connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
    connection.putrequest("POST", "/v1/files")
    connection.putheader("authorization", f"Bearer {gateway.key}")
    connection.putheader("content-type", "multipart/form-data; boundary=b")
    connection.putheader("content-length", length)
    connection.endheaders(b'--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n')
    return closing(connection)


def test_file_comes_back_byte_for_byte_until_it_is_deleted(gateway, client):
    data = random.Random(0).randbytes(3_000_000) + b"\r\n"
    file = client.files.create(file=("données.jsonl", data), purpose="batch")
    assert (file.bytes, file.filename) == (len(data), "données.jsonl")
    assert file.expires_at - file.created_at == 30 * 86400
    assert ok(FileObject, gateway.get(f"/v1/files/{file.id}")) == file.to_dict()
    assert client.files.content(file.id).content == data
    assert ok(FileDeleted, gateway.request("DELETE", f"/v1/files/{file.id}"))["deleted"]
    assert file.id not in on_disk(gateway)
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file.id)


def test_list_is_paged_even_while_its_files_are_deleted(client):
    ids = [client.files.create(file=b"{}", purpose="batch").id for _ in range(5)]
    assert [file.id for file in client.files.list(order="asc", limit=2)] == ids
    assert not list(client.files.list(purpose="batch_output"))
    assert [client.files.delete(file.id).id for file in client.files.list(limit=2)] == ids[::-1]


def test_files_and_batches_belong_to_their_account(gateway):
    batch, other = batch_when(gateway, start_batch(gateway, [chat_line(1)])), gateway.new_key()
    file, path = f"/v1/files/{batch['output_file_id']}", f"/v1/batches/{batch['id']}"
    for route in (
        f"GET {file}",
        f"GET {file}/content",
        f"DELETE {file}",
        f"GET {path}",
        f"POST {path}/cancel",
    ):
        refused(gateway.request(*route.split(), key=other), 404)
    refused(
        gateway.post("/v1/batches", {"input_file_id": batch["input_file_id"], "endpoint": CHAT}, key=other),
        404,
    )
    assert [gateway.get(f"/v1/{kind}", key=other).json()["data"] for kind in ("files", "batches")] == [[], []]


def test_file_name_is_only_text(gateway):
    before, name = on_disk(gateway), "../up/报告; x=1 <b>.jsonl"
    file = ok(FileObject, upload(gateway, b"{}", name))
    assert file["filename"] == name
    assert on_disk(gateway) - before == {file["id"]}
    assert gateway.get(f"/v1/files/{file['id']}/content").headers["content-disposition"] == (
        "attachment; filename*=UTF-8''..%2Fup%2F%E6%8A%A5%E5%91%8A%3B%20x%3D1%20%3Cb%3E.jsonl"
    )


def test_bad_uploads_are_refused_by_cause_and_leave_nothing(gateway):
    before = on_disk(gateway)
    for reply, cause in (
        (upload(gateway, b"{}", purpose="fine-tune"), "'batch'"),
        (upload(gateway, b"{}", purpose=None), "'purpose' is required"),
        (upload(gateway, b"{}", "n" * 300), "255"),
        (upload(gateway, b"{}", note="x" * 300_000), "Apart from its file"),
        (upload(gateway, b"{}", **{"expires_after[seconds]": "soon"}), "expires_after"),
        (upload(gateway, "requests.jsonl", None), "file=@PATH"),
        (gateway.post("/v1/files", {"purpose": "batch"}), "multipart"),
    ):
        assert cause in refused(reply, 400)["message"]
    with begin_upload(gateway, 201 * 2**20) as connection, connection.getresponse() as reply:
        assert (reply.status, b"200 MiB" in reply.read()) == (413, True)
    with begin_upload(gateway, 5_000_000) as connection:
        connection.send(b"x" * 2_000_000)
        wait_until(lambda: on_disk(gateway) != before)
    wait_until(lambda: on_disk(gateway) == before)


def test_expired_and_orphaned_files_leave_the_disk(gateway, client):
    expiry = {"anchor": "created_at", "seconds": 1}
    brief = client.files.create(file=b"{}", purpose="batch", expires_after=expiry).id
    kept = client.files.create(file=b"{}", purpose="batch").id
    folder, orphans, new = (
        gateway.config.server.files_path,
        ["file-" + "0" * 32, "batch_" + "0" * 32],
        "file-" + "1" * 32,
    )
    (folder / orphans[1]).mkdir()
    for name in (orphans[0], f"{orphans[1]}/a.output", "notes.txt", new):
        (folder / name).touch()
    for name in (*orphans, "notes.txt", kept):
        os.utime(folder / name, (0, 0))
    remove_orphans(gateway.store, folder)
    assert on_disk(gateway) & {*orphans, "notes.txt", kept, new} == {"notes.txt", kept, new}
    wait_until(lambda: brief not in on_disk(gateway))
    refused(gateway.get(f"/v1/files/{brief}"), 404)


def test_quotas_hold_and_a_purge_leaves_nothing(start_gateway):
    storage = {"max_files": 3, "max_file_bytes": 30_000, "max_active_batches": 1}
    gateway = start_gateway(storage=storage, limits={"max_body_bytes": 5000})
    assert "max_file_bytes" in refused(upload(gateway, b"x" * 30_001), 413)["message"]
    ids = [ok(FileObject, upload(gateway, b"x" * 9000))["id"] for _ in range(3)]
    assert "max_files" in refused(upload(gateway, b"x"), 413)["message"]
    for id in ids:
        gateway.request("DELETE", f"/v1/files/{id}")

    gateway.engine.pace = 0.002
    batch = batch_when(gateway, start_batch(gateway, [chat_line(n) for n in range(190)]))
    answers, errors = results_of(gateway, batch), results_of(gateway, batch, "error")
    assert answers and len(answers | errors) == 190
    assert {line["error"]["code"] for line in errors.values()} == {"storage_quota_exceeded"}

    gateway.engine.hold()
    again = {"input_file_id": batch["input_file_id"], "endpoint": CHAT}
    assert gateway.post("/v1/batches", again).status_code == 200
    assert "max_active_batches" in refused(gateway.post("/v1/batches", again), 429)["message"]
    respond(gateway, background=True)
    wait_until(lambda: gateway.engine.running == 2)
    purge(gateway.store, gateway.config, "tester")
    wait_until(lambda: not gateway.engine.running and not on_disk(gateway))
    assert not stored_keys(gateway)


def test_answers_that_come_after_their_batch_was_deleted_are_not_left_on_disk(gateway):
    gateway.engine.hold()
    batch = start_batch(gateway, [chat_line(1)])
    wait_until(lambda: gateway.engine.running)
    Batches(gateway.store, gateway.config).drop(batch["id"])
    gateway.engine.release()
    gateway.wait_idle()
    assert gateway.chat().ok  # by now the driver has had the answer
    wait_until(lambda: batch["id"] not in on_disk(gateway))
