from click.testing import CliRunner

from llm_server.cli import main


def test_empty_account_name_is_refused_and_clears_nobody(gateway):
    def clear(name):
        return CliRunner().invoke(main, ["cache", "clear", "--account", name, "--config", str(gateway.file)])

    assert gateway.chat(temperature=0).headers["x-cache"] == "miss"
    assert "--account is empty" in clear("").stderr
    assert gateway.chat(temperature=0).headers["x-cache"] == "hit"
    assert "replies forgotten: 1\n" in clear(gateway.accounts.find(gateway.key)[0].account).stdout
