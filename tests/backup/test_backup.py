import json
import random
import secrets
import zipfile
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest

from llm_server.accounts.keys import Accounts
from llm_server.accounts.purge import purge
from llm_server.backup import archive, contents, writing
from llm_server.backup.restoring import restore_backup
from llm_server.config import MIB, parse_config
from llm_server.errors import GatewayError, SetupError
from llm_server.records.files import FileRecord, Files
from llm_server.records.responses import Responses
from llm_server.store.connection import connect
from llm_server.store.free_space import DiskFull
from llm_server.store.names import Names
from tests import test_snapshots as release
from tests.support.parts import needs, redis_server
from tests.support.serving import llm_server
from tests.support.snapshot import FOLDER, SETTINGS, _dump, load

SNAPSHOT = json.loads((FOLDER / "0.1.0.json").read_text())
PEOPLE = json.loads((FOLDER / "people.json").read_text())


@pytest.fixture
def place(tmp_path, redis_url):
    """Makes an empty place for data, with no gateway running."""
    needs("a real Redis")
    with ExitStack() as stack:

        def make(url=redis_url, **settings):
            name = secrets.token_hex(4)
            server = {"redis_url": url, "redis_prefix": f"{name}:", "data_dir": str(tmp_path / name)}
            raw = settings | {"server": server}
            file, config = tmp_path / f"{name}.json", parse_config(raw)
            file.write_text(json.dumps(raw))
            store = stack.enter_context(closing(connect(config.server)))
            return SimpleNamespace(config=config, store=store, file=file, server=server)

        yield make


@pytest.fixture
def source(place):
    load(filled := place(), SNAPSHOT)
    return filled


@pytest.fixture
def backup(source, tmp_path):
    writing.write_backup(source.store, source.config, path := tmp_path / "backup.zip")
    return path


def restore(path, target):
    with archive.open_verified(path) as opened:
        restore_backup(target.store, target.config, opened)


def everything(place):
    root = place.config.server.files_path
    return _dump(place, ""), {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def test_every_name_is_classed_once():
    classed = [*contents.STORED, *contents.REBUILT, *contents.TRANSIENT]
    assert sorted(classed) == sorted(Names.__struct_fields__), "list it in llm_server/backup/contents.py"


def test_data_of_the_release_goes_from_valkey_to_redis_and_back(tmp_path, place, source, start_gateway):
    file = tmp_path / "backup.zip"
    llm_server("backup", file, "--config", source.file)
    assert file.stat().st_mode & 0o777 == 0o600
    with redis_server(tmp_path / "redis", name="redis-server") as redis:
        middle = place(redis.url)
        assert "valkey_version" not in middle.store.redis.info()
        llm_server("restore", file, "--config", middle.file)
        llm_server("backup", file, "--config", middle.file)
    restore(file, target := place())

    before, after = everything(source), everything(target)
    for name in ("batches-active", "responses-active"):  # their leases have lapsed
        before[0][name]["zset"] = dict.fromkeys(before[0][name]["zset"], 0)
    for value in before[0].values():  # no count of dependents means the same as 0
        if value.get("hash", {}).get("holds") == "0":
            del value["hash"]["holds"]
    assert after == before

    gateway = start_gateway({"has_tools": True, "reply": "After."}, server=target.server, **SETTINGS)
    gateway.key = SNAPSHOT["keys"]["busy"]
    release.unfinished_work_goes_on(gateway, SNAPSHOT["ids"])
    gateway.key = SNAPSHOT["keys"]["user"]
    export = SNAPSHOT["readings"]["user"]["/v1/document-caches/handbook/export"]
    release.documents_can_be_used(gateway, export)
    release.responses_and_files_can_be_used(gateway, SNAPSHOT["ids"])


def test_people_teams_invitations_and_shares_come_back_as_they_were(place, tmp_path):
    load(source := place(), PEOPLE)
    writing.write_backup(source.store, source.config, tmp_path / "file")
    restore(tmp_path / "file", target := place())
    assert everything(target) == everything(source)


def test_backup_made_after_a_purge_holds_nothing_of_the_accounts_but_the_admin_log(place, tmp_path):
    load(source := place(), PEOPLE)
    for name in source.store.redis.zrange(source.store.names.accounts, 0, -1):
        purge(source.store, source.config, name.decode())
    writing.write_backup(source.store, source.config, tmp_path / "file")
    restore(tmp_path / "file", target := place())
    kept = {"audit", "invitations", "invitation-uses", "teams", "team-tokens:vision", "usage:days"}
    for each in (source, target):  # the locks keep erased prompts from being saved again, and expire
        assert {name for name in everything(each)[0] if not name.startswith("state-lock:")} == kept


def test_stray_file_in_a_running_batchs_folder_does_not_spoil_the_backup(source, place, tmp_path):
    folder = next(source.config.server.files_path.glob("batch_*"))
    own = {path.name for path in folder.iterdir()}
    (folder / ".nfs0000000000a1").write_text("deleted while it was open")
    writing.write_backup(source.store, source.config, tmp_path / "file")
    restore(tmp_path / "file", target := place())
    assert {path.name for path in (target.config.server.files_path / folder.name).iterdir()} == own


def test_values_of_many_pieces_keep_their_order_scores_and_expiry(place, tmp_path):
    source, target = place(), place()
    redis, names = source.store.redis, source.store.names
    redis.zadd(names.audit, {b"\xff%d" % number: number / 7 for number in range(1000)})
    redis.hset(names.totals, mapping=dict.fromkeys(range(1000), 1))
    redis.sadd(names.account_keys + "a", *range(1000))
    Accounts(source.store).create("a")
    Responses(source.store, source.config).save("a", "resp_1", "", record=b"{}")
    redis.rpush(names.response_events + "resp_1", *range(1000))
    redis.expire(names.audit, 1000)
    writing.write_backup(source.store, source.config, tmp_path / "file")
    restore(tmp_path / "file", target)
    assert everything(target) == everything(source)
    assert target.store.redis.pexpiretime(target.store.names.audit) == redis.pexpiretime(names.audit)


@pytest.mark.parametrize("seed", range(6))
def test_backup_made_amid_changes_restores_to_a_consistent_whole(place, tmp_path, monkeypatch, seed):
    source, target, rng = place(), place(), random.Random(seed)
    files, responses = Files(source.store, source.config), Responses(source.store, source.config)
    source.config.server.files_path.mkdir(parents=True)
    kept = {}  # id -> account

    def change():
        account, dice = rng.choice("abc"), rng.random()
        Accounts(source.store).create(account)
        if dice < 0.02:
            purge(source.store, source.config, account)
            for id in [id for id in kept if kept[id] == account]:
                del kept[id]
        elif dice < 0.3 and kept:
            files.drop(id := rng.choice(list(kept)))
            del kept[id]
        elif dice < 0.4:
            files.reserve(account, files.new_id(), 7)
        elif dice < 0.6:
            files.path(id := files.new_id()).write_bytes(b"bytes")
            files.publish(account, FileRecord(id, 5, 0, 0, "name", "batch"), 1000)
            kept[id] = account
        else:
            parent = rng.choice(["", *(id for id in kept if kept[id] == account and id.startswith("resp"))])
            responses.save(account, id := responses.new_id(), parent, input=b"[]", output=b"[]")
            kept[id] = account

    def change_and_read(*args, read=writing._parts):
        if rng.random() < 0.4:
            change()
        return read(*args)

    for _ in range(60):
        change()
    before = set(kept)
    monkeypatch.setattr(writing, "_parts", change_and_read)
    assert writing.write_backup(source.store, source.config, tmp_path / "file")[1] == []
    restore(tmp_path / "file", target)

    files, responses = Files(target.store, target.config), Responses(target.store, target.config)
    for id in before & set(kept):
        if id.startswith("file"):
            assert files.find(kept[id], id).bytes == len(files.path(id).read_bytes())
        else:
            assert responses.get(kept[id], id) is not None and list(responses.chain(id))
    # A wrong total, count of dependents or index would leave something behind.
    for account in "abc":
        with suppress(GatewayError):
            purge(target.store, target.config, account)
    assert _dump(target, "response", "file", "key:") == {} and everything(target)[1] == {}


def test_any_cut_or_changed_byte_is_refused_or_harmless(backup, tmp_path):
    def read(path):
        with archive.open_verified(path) as opened:
            return list(opened.pieces()), [(name, member.read()) for name, member in opened.files()]

    whole, data, bad, refusals = read(backup), backup.read_bytes(), tmp_path / "bad.zip", 0
    for at in range(0, len(data), 13):
        bad.write_bytes(data[:at])
        with pytest.raises(SetupError, match="cut short, damaged or not a backup"):
            read(bad)
        bad.write_bytes(data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :])
        try:
            assert read(bad) == whole
        except SetupError:
            refusals += 1
    assert refusals > len(data) / 13 / 2


@pytest.mark.parametrize(
    ("member", "data", "message"),
    [
        (archive.MANIFEST, '{"llm_server_backup": 2}', "has format 2.*newer llm-server"),
        ("files/../outside", "text", "does not belong in it"),
    ],
)
def test_backup_of_another_shape_is_refused(backup, place, tmp_path, member, data, message):
    with zipfile.ZipFile(backup) as old, zipfile.ZipFile(tmp_path / "other.zip", "w") as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | {member: data}).items():
            new.writestr(name, content)
    with pytest.raises(SetupError, match=message):
        restore(tmp_path / "other.zip", target := place())
    assert everything(target) == ({}, {})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda store: Accounts(store).create("ann"), "not empty"),
        (lambda store: store.redis.zadd(store.names.webs, {"web": 2**50}), "is running on this Redis"),
        (lambda store: store.redis.sadd(store.names.restoring, ""), "was killed"),
    ],
)
def test_redis_in_use_is_left_as_it_is(backup, place, spoil, message):
    spoil((target := place()).store)
    before = everything(target)
    with pytest.raises(SetupError, match=message):
        restore(backup, target)
    assert everything(target) == before


def test_too_little_room_changes_nothing(source, place, tmp_path):
    # Small members take Redis many times their size, which shows only as they are loaded.
    source.store.redis.zadd(source.store.names.audit, dict.fromkeys(range(60_000), 0))
    writing.write_backup(source.store, source.config, file := tmp_path / "file")
    target = place(storage={"min_free_bytes": 2**60})
    with pytest.raises(DiskFull):
        restore(file, target)
    assert everything(target) == ({}, {})
    with redis_server(tmp_path / "small") as redis:
        target = place(redis.url)
        for room, message in ((0, "too little memory"), (MIB, "used memory > 'maxmemory'")):
            target.store.redis.config_set("maxmemory", target.store.redis.info()["used_memory"] + room)
            assert message in llm_server("restore", file, "--config", target.file, status=1).stderr
            assert everything(target) == ({}, {})


def test_failed_backup_leaves_the_older_one(backup, source, place):
    before = backup.read_bytes()
    with pytest.raises(DiskFull):
        writing.write_backup(source.store, place(storage={"min_free_bytes": 2**60}).config, backup)
    assert "Nothing is stored" in llm_server("backup", backup, "--config", place().file, status=1).stderr
    assert backup.read_bytes() == before and not list(backup.parent.glob(".*"))


def test_file_without_bytes_is_reported(source, tmp_path):
    (source.config.server.files_path / SNAPSHOT["ids"]["input"]).unlink()
    failed = llm_server("backup", tmp_path / "file", "--config", source.file, status=1)
    assert SNAPSHOT["ids"]["input"] in failed.stderr and (tmp_path / "file").exists()
