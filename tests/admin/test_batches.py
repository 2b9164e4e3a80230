from tests.support.parts import wait_until
from tests.support.stored import batch_when, chat_line, refused, results_of, start_batch


def test_admin_lists_and_cancels_anyones_batch(gateway, admin, operator_of):
    name, other_key = gateway.accounts.find(gateway.key)[0].account, gateway.new_key()
    gateway.engine.hold()
    batch = start_batch(gateway, [chat_line(n) for n in range(9)], metadata={"note": "private words"})
    other = start_batch(gateway, [chat_line(1)], key=other_key)
    batch_when(gateway, batch, lambda now: now["in_progress_at"])
    wait_until(lambda: gateway.engine.running == 2)

    listed = admin.get("batches")
    assert [each["id"] for each in listed["batches"]] == [batch["id"], other["id"]]
    assert "private" not in str(listed)
    assert admin.get("batches", offset=1, limit=1)["batches"][0]["id"] == other["id"]
    (own,) = admin.get("batches", account=name)["batches"]
    assert (own["account"], own["status"], own["total"], own["completed"]) == (name, "in_progress", 9, 0)

    path = f"batches/{batch['id']}/cancel"
    assert refused(operator_of(gateway, "read-only").call("POST", path), 403)["code"] == "read_only_key"
    assert admin.call("POST", path).json()["status"] == "cancelling"
    ended = batch_when(gateway, batch)
    assert (ended["status"], len(results_of(gateway, ended, "error"))) == ("cancelled", 9)
    assert admin.call("POST", path).json()["status"] == "cancelled"
    assert admin.actions() == [("cancel_batch", batch["id"])]

    gateway.engine.release()
    assert batch_when(gateway, other, key=other_key)["status"] == "completed"
    assert refused(admin.call("POST", f"batches/{other['id']}/cancel"), 409)["code"] == "not_cancellable"
    assert refused(admin.call("POST", "batches/nothing/cancel"), 404)["code"] == "not_found"
    assert admin.get("batches") == {"batches": [], "count": 0}
