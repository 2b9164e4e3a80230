import json
import re
import tomllib
from pathlib import Path

import msgspec
import pytest

from llm_server import config
from llm_server.config import load_config, parse_config
from llm_server.errors import SetupError

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "`[server]`": config.ServerConfig,
    "`[auth]`": config.AuthConfig,
    "`[auth.oidc]`": config.OidcConfig,
    "`[limits]`": config.LimitsConfig,
    "`[devices.NAME]`": config.DeviceConfig,
    "`[models.NAME]`": config.ModelConfig,
    "Each of `backends`": config.BackendConfig,
    "`[tiers.NAME]`": config.TierConfig,
    "`[cache]`": config.CacheConfig,
    "`[prompt_cache]`": config.PromptCacheConfig,
    "`[storage]`": config.StorageConfig,
}


def load(tmp_path, text, **options):
    (tmp_path / "config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(tmp_path / "config.toml", **options)


def test_reference_has_every_setting_with_its_default():
    assert set(SECTIONS.values()) | {config.Config} == set(config.Section.__subclasses__())
    parts = (ROOT / "docs/configuration.md").read_text().split("\n## ")[1:]
    tables = {
        part.partition("\n")[0]: dict(re.findall(r"(?m)^\| `(\w+)` \| (.*?) \|", part)) for part in parts
    }
    for heading, section in SECTIONS.items():
        fields = msgspec.structs.fields(section)
        assert set(tables[heading]) == {field.name for field in fields}
        for field in fields:
            if field.default not in ("", None, msgspec.NODEFAULT):
                assert tables[heading][field.name] == f"`{json.dumps(field.default)}`", field.name


def test_every_example_in_the_docs_is_valid():
    pages = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/recipes.md"}  # other programs'
    examples = [each for page in pages for each in re.findall(r"(?s)```toml\n(.*?)```", page.read_text())]
    assert examples
    for example in examples:
        parse_config(tomllib.loads(example))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[server]\nprot = 1", "server.prot: there is no such setting"),
        (
            "[models.m]\ndefaults = { temperature = 9 }",
            "models.m.defaults.temperature: Expected `float` <= 5",
        ),
        ("[models.m]\ndefaults = { id_slot = 1 }", "models.m.defaults.id_slot: there is no such setting"),
        (
            "[models.m.defaults.chat_template_kwargs]\nmessages = 1",
            "chat_template_kwargs.messages: the engine",
        ),
        ('[models.a]\nfallbacks = ["b"]', "models.a.fallbacks: there is no [models.b]"),
        ('[models.a]\nfallbacks = ["x"]\n[models.b]\naliases = ["x"]', "That is an alias: write 'b'"),
        ('[models.a]\nfallbacks = ["a"]', "models.a.fallbacks: they form a cycle, a -> a"),
        ('[models]\na.fallbacks = ["b"]\nb.fallbacks = ["c"]\nc.fallbacks = ["a"]', "a -> b -> c -> a"),
        ('[models.a]\ndevices = ["gpu"]', "models.a.devices: there is no [devices.gpu]"),
        ('[models.a]\ncommand = ["engine"]', 'models.a: command needs "{port}"'),
        ('[models.a]\ncommand = "engine {port}"', "models.a.command: Expected `array`"),
        ("[devices.g]\nmemory_gb = 8\n[models.a]\nmemory_gb = 9", "it needs 9 GB, and g has 8 GB"),
        ("[sever]", "sever: there is no such setting"),
        ('[server]\nport = "80"', "server.port: Expected `int`"),
        ("[tiers.free]\nweight = 0", "tiers.free.weight"),
        ('[models.a]\nbackends = [{url = "http://x", slot = 1}]', "models.a.backends[0].slot"),
        ('[models.a]\nbackends = [{url = "localhost:8080"}]', "models.a.backends[0]: url must"),
        ('[models.a]\nbackends = [{url = "http://x:port"}]', "models.a.backends[0]"),
        ('[models.a]\nprompt_format = "chatml"', "models.a.prompt_format"),
        ('[models.a]\naliases = ["b"]\n[models.b]', "models.a.aliases"),
        ("[models.qwen2.5]", 'write [models."qwen2.5"]'),
        ('[auth]\nanonymous_tier = "free"', "auth.anonymous_tier"),
        ('[auth]\ntrusted_proxies = ["nginx"]', "trusted_proxies"),
        ("[server]\nhost = “x”", "line 2"),
        ("[server]".encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_mistake_is_refused_by_name(tmp_path, text, says):
    with pytest.raises(SetupError, match=re.escape(says)):
        load(tmp_path, text)


def test_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    text = '[server]\nport = 1\n\n[models.a]\nsystem_prompt = """\nBe brief.\n你好"""'
    assert load(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == load(tmp_path, text)


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_SERVER_PORT", "2")
    monkeypatch.setenv("LLM_SERVER_HOST", "variable")
    text = '[server]\nport = 1\nhost = "file"\ndata_dir = "data"'
    server = load(tmp_path, text, flags={"port": None, "host": "flag"}).server
    assert (server.port, server.host, server.data_dir) == (2, "flag", str(tmp_path / "data"))
    monkeypatch.setenv("LLM_SERVER_PORT", "http")
    with pytest.raises(SetupError, match="LLM_SERVER_PORT"):
        load(tmp_path, text)
