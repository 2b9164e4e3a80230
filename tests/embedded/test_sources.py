import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from llm_server.embedded import downloads
from llm_server.embedded.sources import choose, find_model, model_name
from llm_server.errors import SetupError

LISTING = [
    "README.md",
    "Tiny-Q2_K.gguf",
    "Tiny-Q2_K_L.gguf",
    "Tiny-Q4_K_M.gguf",
    "Tiny-UD-Q4_K_XL.gguf",
    "Tiny-BF16.gguf",
    "Tiny-F16.gguf",
    "Q8_0/Tiny-Q8_0-00002-of-00002.gguf",
    "Q8_0/Tiny-Q8_0-00001-of-00002.gguf",
    "mmproj-BF16.gguf",
    "mmproj-F16.gguf",
]
SPLIT = ("Q8_0/Tiny-Q8_0-00001-of-00002.gguf", "Q8_0/Tiny-Q8_0-00002-of-00002.gguf")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        status, headers = 200, {}
        if path.startswith("/api/models/acme/Tiny-GGUF/tree/"):
            body = json.dumps([{"type": "file", "path": n, "size": 1, "oid": "0"} for n in LISTING]).encode()
        elif path.startswith("/acme/Tiny-GGUF/resolve/"):
            body = b"GGUF" + path.split("/", 5)[5].encode()
            headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        else:
            status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
        self.server.paths.append(path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub" / "cache"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield server
        server.shutdown()


@pytest.mark.slow
def test_split_model_and_projector_are_downloaded_once_and_again_if_deleted(hub):
    files = downloads.model("acme/Tiny-GGUF:q8_0")
    assert [Path(path).read_bytes() for path in files.weights] == [b"GGUF" + n.encode() for n in SPLIT]
    assert [Path(path).name for path in files.weights] == [Path(name).name for name in SPLIT]
    assert Path(files.projector).read_bytes() == b"GGUFmmproj-F16.gguf"

    hub.paths.clear()
    assert downloads.model("acme/Tiny-GGUF:q8_0") == files
    assert hub.paths == []

    Path(files.weights[1]).resolve().unlink()
    assert find_model("acme/Tiny-GGUF:q8_0") is None
    assert Path(downloads.model("acme/Tiny-GGUF:q8_0").weights[1]).exists()


def test_unknown_repository_is_named(hub):
    with pytest.raises(SetupError, match="acme/missing is neither a file nor a repository"):
        downloads.model("acme/missing")


@pytest.mark.parametrize(
    ("wanted", "weights"),
    [
        (None, ("Tiny-Q4_K_M.gguf",)),
        ("q2_k", ("Tiny-Q2_K.gguf",)),
        ("F16", ("Tiny-F16.gguf",)),
        ("UD-Q4_K_XL", ("Tiny-UD-Q4_K_XL.gguf",)),
        ("Tiny-BF16.gguf", ("Tiny-BF16.gguf",)),
        ("Q8_0", SPLIT),
        ("Tiny-Q8_0-00002-of-00002.gguf", SPLIT),
    ],
)
def test_file_is_chosen_by_name_or_quantisation(wanted, weights):
    assert choose("a/b", LISTING, wanted).weights == weights


SIDECARS = [
    "eagle3-T-Q4_K_M.gguf",
    "mtp-T-Q4_K_M.gguf",
    "dflash-T-Q4_0.gguf",
    "imatrix.gguf",
    "T.imatrix.gguf",
]
SHARDS = ("t-q4_k_m-00001-of-00002.gguf", "t-q4_k_m-00002-of-00002.gguf")


@pytest.mark.parametrize(
    ("names", "wanted", "weights"),
    [
        ([*SIDECARS, "T-Q8_0.gguf"], None, ("T-Q8_0.gguf",)),
        ([*SIDECARS, "T-MXFP4.gguf"], None, ("T-MXFP4.gguf",)),
        ([*SIDECARS, "T-Q4_K_M.gguf", "T-DFlash-Q4_K_M.gguf"], "q4_k_m", ("T-Q4_K_M.gguf",)),
        ([*SIDECARS, "T-Q8_0.gguf"], "mtp-T-Q4_K_M.gguf", ("mtp-T-Q4_K_M.gguf",)),
        (["T-MTP-Q4_K_M.gguf", "T-MTP-Q8_0.gguf"], None, ("T-MTP-Q4_K_M.gguf",)),
        (["T-Q4_K_M-imatrix.gguf", "imatrix.gguf"], None, ("T-Q4_K_M-imatrix.gguf",)),
        ([*SHARDS, "t-q4_k_m.gguf"], None, ("t-q4_k_m.gguf",)),
        ([*(f"split/{name}" for name in SHARDS), "t-q4_k_m.gguf"], "Q4_K_M", ("t-q4_k_m.gguf",)),
        ([*SHARDS, "t-q4_k_m.gguf"], SHARDS[1], SHARDS),
        ([*SHARDS, *(f"t-q4_k_m-0000{n}-of-00003.gguf" for n in "123")], None, SHARDS),
    ],
)
def test_one_copy_of_the_model_is_chosen_and_no_draft(names, wanted, weights):
    assert choose("a/b", names, wanted).weights == weights


def test_only_model_of_a_repository_needs_no_choice():
    files = choose("a/b", ["model.gguf"], None)
    assert (files.weights, files.projector) == (("model.gguf",), "")


@pytest.mark.parametrize(
    ("names", "wanted", "message"),
    [
        (LISTING, "Q3", r"nothing that matches 'Q3'.*Tiny-Q2_K\.gguf"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], None, r"several models.*a-Q4_K_M\.gguf, b-Q4_K_M\.gguf"),
        (["model.safetensors"], None, "has no GGUF file"),
    ],
)
def test_unclear_choice_lists_what_there_is(names, wanted, message):
    with pytest.raises(SetupError, match=message):
        choose("a/b", names, wanted)


def test_local_file_must_be_a_whole_gguf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.gguf").write_text("<html>")
    Path("big-00001-of-00002.gguf").write_text("GGUF")
    for source, message in [
        ("page.gguf", "is not a GGUF file"),
        ("models/typo.gguf", "typo.gguf: No such file"),
        ("big-00001-of-00002.gguf", "big-00002-of-00002.gguf: No such file"),
        (".", "Is a directory"),
    ]:
        with pytest.raises(SetupError, match=message):
            find_model(source)
    Path("big-00002-of-00002.gguf").write_text("GGUF")
    assert find_model("big-00002-of-00002.gguf").weights[0] == str(tmp_path / "big-00001-of-00002.gguf")


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("Qwen/Qwen3-4B-GGUF:Q4_K_M", "qwen3-4b"),
        ("/models/My Model@2.gguf", "my-model-2"),
        ("models/big-Q8_0-00001-of-00003.gguf", "big-q8_0"),
    ],
)
def test_model_is_named_after_its_source(source, name):
    assert model_name(source) == name
