"""Every setting, with its default. docs/configuration.md explains each, and a test keeps the two in step."""

import graphlib
import hashlib
import ipaddress
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
import platformdirs
from msgspec import Meta, Struct, field

from llm_server.errors import SetupError
from llm_server.sampling import Defaults
from llm_server.template_kwargs import why_withheld

Count = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]
Gigabytes = Annotated[float, Meta(gt=0, le=10**6)]  # of 2**30 bytes, as GPUs are sold
ModelTask = Literal["chat", "embedding", "rerank", "transcription"]
MIB = 2**20
GIB = 2**30
DAY = 86400
ANONYMOUS = "(anonymous)"  # the account of callers without a key; a space and their address may follow


def mib(gigabytes: float) -> int:
    """Rounded down, so that parts which add up to a whole still fit in it."""
    return max(1, int(gigabytes * 1024))


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ServerConfig(Section, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    data_dir: str = field(default_factory=lambda: platformdirs.user_data_dir("llm-server"))
    files_dir: str = ""
    redis_url: str = ""
    redis_prefix: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]*\Z")] = "llm:"
    web_processes: Count = 1
    max_connections: Count = 20_000
    cors_origins: tuple[str, ...] = ("*",)
    public_status: bool = True
    stream_comments: bool = True
    stream_comment_seconds: Seconds = 5
    stream_grace_seconds: Seconds = 2
    drain_seconds: Seconds = 60
    tiktoken: bool = True
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def files_path(self) -> Path:
        return Path(self.files_dir or Path(self.data_dir, "files"))

    @property
    def socket_path(self) -> Path:
        """Where the embedded Redis listens. A socket's path has room for only about 100 bytes."""
        path = Path(self.data_dir, "redis", "redis.sock")
        if len(bytes(path)) <= 100:
            return path
        return Path(
            f"/tmp/llm-server-{os.getuid()}-{hashlib.sha256(bytes(path)).hexdigest()[:16]}", path.name
        )


class OidcConfig(Section, frozen=True):
    issuer: str
    client_id: Annotated[str, Meta(min_length=1)]
    client_secret_env: str = ""
    scopes: tuple[str, ...] = ("openid", "email", "profile")
    groups_claim: str = "groups"
    trust_email: bool = False
    allowed_domains: tuple[str, ...] = ()
    allowed_groups: tuple[str, ...] = ()
    approval: bool = False
    tier: str = "default"
    group_tiers: dict[str, str] = field(default_factory=dict)
    group_teams: dict[str, str] = field(default_factory=dict)
    admin_groups: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        parts = urlsplit(self.issuer)
        schemes = ("http", "https") if parts.hostname in ("localhost", "127.0.0.1", "::1") else ("https",)
        if parts.scheme not in schemes or not parts.hostname:
            raise ValueError("issuer must look like https://login.example.org")
        if "/.well-known/" in parts.path:
            raise ValueError("issuer must end before /.well-known/")
        if "openid" not in self.scopes:
            raise ValueError("scopes must include 'openid'")
        for domain in self.allowed_domains:
            if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", domain):
                raise ValueError(f"allowed_domains: {domain!r} is not a domain like example.org")


class AuthConfig(Section, frozen=True):
    anonymous_tier: str = ""
    trusted_proxies: tuple[str, ...] = ()
    match_email: tuple[Annotated[str, Meta(pattern=r"^[^\s@*]+\Z")], ...] = ()
    max_frontend_accounts: Count = 10_000
    frontend_jwt_secret_env: str = ""
    own_key_days: Annotated[float, Meta(gt=0, le=36_500)] = 30
    oidc: OidcConfig | None = None

    def __post_init__(self) -> None:
        for proxy in self.trusted_proxies:
            try:
                ipaddress.ip_network(proxy, strict=False)
            except ValueError:
                raise ValueError(f"trusted_proxies: {proxy!r} is not an address or a network") from None

    def matches_email(self, address: str) -> bool:
        """Whether all who come with this address, by a frontend or by signing in, are one account."""
        mailbox, _, domain = address.rpartition("@")
        return bool(mailbox) and domain.isascii() and domain.lower() in map(str.lower, self.match_email)


class LimitsConfig(Section, frozen=True):
    max_body_bytes: Count = 32 * MIB
    max_messages: Count = 200_000
    max_json_depth: Annotated[int, Meta(gt=0, le=200)] = 100
    max_json_values: Count = 1_200_000
    max_n: Count = 16
    max_inputs: Count = 2048
    max_queue: Count = 20_000
    max_queued_bytes: Count = 256 * MIB
    max_wait_seconds: Seconds = 300
    max_generation_seconds: Seconds = 600
    client_timeout_seconds: Seconds = 60
    pausing: bool = True


class BackendConfig(Section, frozen=True):
    url: str
    kind: Literal["auto", "llama.cpp", "vllm", "sglang", "lightllm", "ollama", "transformers", "openai"] = (
        "auto"
    )
    slots: Annotated[int, Meta(gt=0, le=1024)] | None = None
    context: Count | None = None
    model: str = ""
    api_key_env: str = ""
    ca_file: str = ""
    state_dir: str = ""
    down_reason: str = ""
    connect_seconds: Seconds = 3
    first_token_seconds: Seconds = 300
    silence_seconds: Seconds = 120

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("url must look like http://host:port")
        if parts.username or parts.password:
            raise ValueError("url must hold no password: name a variable in api_key_env")

    @property
    def root(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1")

    @property
    def id(self) -> str:
        """Identifies the engine, so that two models that name the same one share its slots."""
        return hashlib.sha256(f"{self.root} {self.model}".encode()).hexdigest()[:12]


class DeviceConfig(Section, frozen=True):
    memory_gb: Gigabytes
    env: dict[str, str] = field(default_factory=dict)
    address: str = ""


class ModelConfig(Section, frozen=True):
    aliases: tuple[str, ...] = ()
    task: ModelTask | None = None
    prompt_format: Literal["auto", "instruct", "chat_template"] = "auto"
    system_prompt: str = ""
    overflow: Literal["trim", "refuse"] = "trim"
    expose_name: bool = True
    strict_fields: bool = False
    defaults: Defaults = field(default_factory=Defaults)
    context: Count | None = None
    max_output_tokens: Count | None = None
    control_tokens: tuple[str, ...] = ()
    think_tags: Literal["reasoning", "text"] = "reasoning"
    fallbacks: tuple[str, ...] = ()
    backends: tuple[BackendConfig, ...] = ()
    # For a model that is loaded on a device.
    devices: tuple[str, ...] = ()
    memory_gb: Gigabytes | None = None
    preload: bool = True
    idle_seconds: Seconds | None = None
    load_seconds: Seconds = 600
    # The rest is for an engine that the gateway starts.
    command: tuple[str, ...] = ()
    port: Annotated[int, Meta(gt=0, le=65535)] | None = None
    source: str = ""
    slots: Annotated[int, Meta(gt=0, le=256)] | None = None
    gpu_layers: Annotated[int, Meta(ge=-1)] | None = None
    threads: Count | None = None
    embeddings: bool = True
    engine_args: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.source and self.backends:
            raise ValueError("give either source or backends, not both")
        if self.command and (self.source or self.backends):
            raise ValueError("give only one of command, source and backends")
        if self.command and not self.port and not any("{port}" in word for word in self.command):
            raise ValueError('command needs "{port}" where the engine takes its port, or else set `port`')
        if self.backends and self.devices and len(self.devices) != len(self.backends):
            raise ValueError("devices must name one device for each of the backends, in their order")
        if self.backends and not self.devices and (self.memory_gb or self.idle_seconds):
            raise ValueError("with backends, memory_gb and idle_seconds need `devices`")
        for name, value in (self.defaults.chat_template_kwargs or {}).items():
            why = why_withheld(name, value)
            if name == "enable_thinking" and not isinstance(value, bool):
                why = "it must be true or false"
            if why:
                raise ValueError(f"defaults.chat_template_kwargs.{name}: {why}")

    @property
    def is_launched(self) -> bool:
        """Whether the gateway starts its engine."""
        return bool(self.source or self.command)

    def shown_as(self, name: str) -> str:
        """The model's name in public lists: its first alias, if expose_name is off."""
        return name if self.expose_name else next((alias for alias in self.aliases if alias != "*"), name)


class TierConfig(Section, frozen=True):
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1
    priority: Annotated[int, Meta(ge=-100, le=100)] = 0
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    tokens_per_day: Count | None = None
    max_running: Count | None = None
    max_waiting: Count | None = None
    max_output_tokens: Count | None = None
    models: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None  # names or aliases; None is all


class CacheConfig(Section, frozen=True):
    policy: Literal["deterministic", "always", "off"] = "deterministic"
    scope: Literal["account", "global"] = "account"
    dedupe_inflight: bool = True
    stream_cache: bool = True
    ttl_seconds: Seconds = 3600
    max_entries: Count = 10_000
    max_bytes: Count = 256 * MIB
    drop_adjacent_duplicates: bool = False
    drop_assistant_history: bool = False
    affinity_slack_tokens: Annotated[int, Meta(ge=0)] = 2048


class PromptCacheConfig(Section, frozen=True):
    enabled: bool = True
    min_tokens: Count = 256
    max_bytes: Count = 20 * GIB
    max_files: Count = 256
    ttl_seconds: Seconds = 7 * DAY


class StorageConfig(Section, frozen=True):
    """Quotas are for each account."""

    max_document_caches: Count = 100
    max_document_bytes: Count = 64 * MIB
    max_responses: Count = 10_000
    max_response_bytes: Count = 256 * MIB
    response_ttl_seconds: Seconds = 30 * DAY
    max_files: Count = 1000
    max_file_bytes: Count = 2 * GIB
    file_ttl_seconds: Seconds = 30 * DAY
    max_active_batches: Count = 20
    usage_days: Count = 400
    min_free_bytes: Annotated[int, Meta(ge=0)] | None = None  # of each disk, for all accounts together


class Config(Section, frozen=True):
    server: ServerConfig = field(default_factory=ServerConfig)
    auth: AuthConfig = AuthConfig()
    limits: LimitsConfig = LimitsConfig()
    devices: dict[str, DeviceConfig] = field(default_factory=dict)
    models: dict[str, ModelConfig] = field(default_factory=dict)
    tiers: dict[str, TierConfig] = field(default_factory=dict)
    cache: CacheConfig = CacheConfig()
    prompt_cache: PromptCacheConfig = PromptCacheConfig()
    storage: StorageConfig = StorageConfig()

    def __post_init__(self) -> None:
        self.tiers.setdefault("default", TierConfig())
        if self.auth.anonymous_tier and self.auth.anonymous_tier not in self.tiers:
            raise ValueError(f"auth.anonymous_tier: there is no [tiers.{self.auth.anonymous_tier}]")
        if oidc := self.auth.oidc:
            for tier in (oidc.tier, *oidc.group_tiers.values()):
                if tier not in self.tiers:
                    raise ValueError(f"auth.oidc: there is no [tiers.{tier}]")
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            if not re.fullmatch(r"[^\s@|]{1,200}", name):
                raise ValueError(f"models.{name}: a name has up to 200 characters, and no space, @ or |")
            for alias in model.aliases:
                if owners.setdefault(alias, name) != name:
                    raise ValueError(f"models.{name}.aliases: {alias!r} already names {owners[alias]!r}")
        self._check_fallbacks(owners)
        self._check_devices()
        if self.models:  # else `serve` adds one from its flags, and then checks again
            self._check_tier_models(owners.keys() - {"*"})

    def _check_tier_models(self, known: set[str]) -> None:
        for name, tier in self.tiers.items():
            for model in tier.models or ():
                if model not in known:
                    choice = f"Name some of {', '.join(self.models)}, or leave the setting out for all"
                    raise ValueError(f"tiers.{name}.models: there is no model {model!r}. {choice}")

    def _check_devices(self) -> None:
        for name in self.devices:
            if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
                raise ValueError(f"devices.{name}: a name has up to 64 letters, digits and _.-")
        for name, model in self.models.items():
            for device in model.devices:
                if device not in self.devices:
                    raise ValueError(f"models.{name}.devices: there is no [devices.{device}]")
            sizes = {each: self.devices[each].memory_gb for each in model.devices or self.devices}
            # A backend is on one device and no other, so each has to fit its own.
            room = (min if model.backends else max)(sizes.values(), default=None)
            if room and model.memory_gb and model.memory_gb > room:
                have = ", ".join(f"{device} has {size:g} GB" for device, size in sizes.items())
                raise ValueError(f"models.{name} can never fit: it needs {model.memory_gb:g} GB, and {have}")

    def _check_fallbacks(self, owners: Mapping[str, str]) -> None:
        for name, model in self.models.items():
            for fallback in model.fallbacks:
                if fallback not in self.models:
                    hint = f". That is an alias: write {owners[fallback]!r}" if fallback in owners else ""
                    raise ValueError(f"models.{name}.fallbacks: there is no [models.{fallback}]{hint}")
        try:
            graphlib.TopologicalSorter({name: each.fallbacks for name, each in self.models.items()}).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            raise ValueError(
                f"models.{cycle[0]}.fallbacks: they form a cycle, {' -> '.join(cycle)}"
            ) from None

    def fallbacks_of(self, name: str) -> list[str]:
        """The model's fallbacks in order, and then theirs."""
        found = list(dict.fromkeys(self.models[name].fallbacks))
        for each in found:  # It grows as it is read.
            found += [further for further in self.models[each].fallbacks if further not in found]
        return found

    @property
    def backends(self) -> dict[str, BackendConfig]:
        return {backend.id: backend for model in self.models.values() for backend in model.backends}


def load_config(path: str | os.PathLike[str] | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    """Read the file (TOML, or JSON by its suffix), then LLM_SERVER_* variables and `flags` for [server]."""
    path = path or os.environ.get("LLM_SERVER_CONFIG")
    raw = _read(Path(path)) if path else {}
    given = {key: value for key, value in (flags or {}).items() if value is not None}
    overrides = _from_environment() | given
    _anchor_paths(overrides, Path.cwd())
    if isinstance(raw.setdefault("server", {}), dict):
        raw["server"] |= overrides
    return parse_config(raw, str(path or "settings"))


def parse_config(raw: Mapping[str, Any], origin: str = "settings") -> Config:
    # msgspec's errors leave out the keys of a table, so named sections are converted one by one first.
    for section, kind in (("devices", DeviceConfig), ("models", ModelConfig), ("tiers", TierConfig)):
        if isinstance(raw.get(section), dict):
            for name, value in raw[section].items():
                _convert(value, kind, origin, f"{section}.{name}")
    config: Config = _convert(raw, Config, origin, "")
    return config


def _convert(value: object, kind: type, origin: str, table: str) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        key = (table + where.rstrip("`")).strip(".")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            key, problem = f"{key}.{unknown[1]}".strip("."), "there is no such setting"
            if table and not where and isinstance(value, dict) and isinstance(value.get(unknown[1]), dict):
                section, _, name = key.partition(".")
                problem += f'. If that is a name with a dot in it, write [{section}."{name}"]'
        raise SetupError(": ".join(filter(None, (origin, key, problem)))) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        raw: dict[str, Any] = msgspec.json.decode(text) if path.suffix == ".json" else tomllib.loads(text)
    except UnicodeDecodeError:
        raise SetupError(f"{path}: save the file as UTF-8") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"{path}: {error}") from None
    _anchor_paths(raw, path.absolute().parent)
    return raw


def _anchor_paths(value: object, folder: Path) -> None:
    """Make relative paths start at `folder`, so that they mean the same wherever a command is run."""
    if isinstance(value, list):
        for item in value:
            _anchor_paths(item, folder)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(item, str):
                _anchor_paths(item, folder)
            elif item and key in ("data_dir", "files_dir", "ca_file", "state_dir", "source"):
                path = folder / os.path.expanduser(item)
                if key != "source" or path.is_file():
                    value[key] = os.path.abspath(path)


def _from_environment() -> dict[str, Any]:
    values = {}
    for setting in msgspec.structs.fields(ServerConfig):
        name = f"LLM_SERVER_{setting.name.upper()}"
        if text := os.environ.get(name):
            value = [item.strip() for item in text.split(",")] if setting.type == tuple[str, ...] else text
            try:
                values[setting.name] = msgspec.convert(value, setting.type, strict=False)
            except msgspec.ValidationError as error:
                raise SetupError(f"{name}: {error}") from None
    return values
