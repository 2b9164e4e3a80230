def test_stats_needs_no_key_and_names_nobody(gateway):
    reply = gateway.get("/stats", key="")
    assert reply.json()["running_model"] == "chat"
    assert reply.json()["queue"] == {"waiting": 0, "running": 0, "estimated_wait_sec": 0}
    assert "127.0.0.1" not in reply.text
