import pytest
from click.testing import CliRunner

from llm_server.cli import main
from tests.support.parts import free_port, redis_server


@pytest.fixture
def check(tmp_path):
    def run(*words, status):
        result = CliRunner().invoke(main, ["check", "--data-dir", str(tmp_path), *map(str, words)])
        assert result.exit_code == status, result.output
        return result.output

    return run


def test_sound_setup_passes_without_warnings(check, tmp_path, engine):
    with redis_server(tmp_path, append_only=True) as redis:
        output = check("--redis-url", redis.url, "--backend", engine.url, status=0)
    assert f"{engine.url}: llama.cpp, 4 slots of 2048 tokens" in output
    assert [line.split()[0] for line in output.splitlines()] == ["ok"] * 3


def test_redis_that_evicts_or_forgets_is_a_warning(check, tmp_path, engine):
    with redis_server(tmp_path, args=["--maxmemory-policy", "allkeys-lru"]) as redis:
        output = check("--redis-url", redis.url, "--backend", engine.url, status=0)
    assert "warning  Redis evicts keys when full (allkeys-lru)" in output
    assert "warning  Redis does not persist" in output


def test_full_redis_fails(check, tmp_path, engine):
    with redis_server(tmp_path, args=["--maxmemory", "1"]) as redis:
        output = check("--redis-url", redis.url, "--backend", engine.url, status=1)
    assert "FAILED   Redis" in output and "maxmemory" in output


def test_every_failure_is_listed_and_no_password(check, tmp_path, engine):
    dead = f"http://127.0.0.1:{free_port()}"
    with redis_server(tmp_path, password="right-secret") as redis:
        wrong = redis.url.replace("right", "wrong")
        output = check("--redis-url", wrong, "--backend", dead, "--backend", engine.url, status=1)
    assert [line.split()[0] for line in output.splitlines()] == ["ok", "FAILED", "FAILED", "ok"]
    assert dead in output and "secret" not in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[server]\nprot = 1", "server.prot: there is no such setting"),
        pytest.param(
            '[models.chat]\nsource = "typo.gguf"', "typo.gguf: No such file", marks=pytest.mark.slow
        ),
        ('[server]\nredis_url = "localhost:6379"', "redis_url must start with"),
    ],
)
def test_wrong_setting_is_named(check, tmp_path, text, message):
    (tmp_path / "settings.toml").write_text(text)
    assert message in check("--config", tmp_path / "settings.toml", status=1)
