import json

from click.testing import CliRunner

from llm_server.cli import main
from llm_server.usage import audit
from tests.support.stored import batch_when, chat_line, start_batch


def test_command_lists_and_cancels_a_batch_and_the_log_has_it(gateway):
    def batches(*words):
        return CliRunner().invoke(main, ["batches", *words, "--config", str(gateway.file)])

    gateway.engine.hold()
    batch = start_batch(gateway, [chat_line(n) for n in range(5)])
    assert batch["id"] in batches("list").stdout
    assert json.loads(batches("list", "--json", "--account", "nobody").stdout) == []
    assert "is cancelling" in batches("cancel", batch["id"]).stderr
    assert batch_when(gateway, batch)["status"] == "cancelled"
    (action,), _ = audit.actions(gateway.store, 0, 1)
    assert (action.account, action.action, action.target) == ("(command line)", "cancel_batch", batch["id"])
    missing = batches("cancel", "batch_0")
    assert (missing.exit_code, "does not exist" in missing.stderr) == (1, True)
