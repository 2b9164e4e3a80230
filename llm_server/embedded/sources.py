"""From a model's source, a GGUF path or `owner/repo[:file or quantisation]`, to files on this machine."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec

from llm_server.embedded import starter
from llm_server.embedded.cache_folder import cache_path, making
from llm_server.errors import SetupError

PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q8_0")
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?::(.+))?")
_PIECE = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


class ModelFiles(msgspec.Struct, frozen=True):
    weights: tuple[str, ...]  # llama-server is given the first piece, and finds the others beside it
    projector: str = ""  # for images
    version: int = 1


def model_name(source: str) -> str:
    hub = None if os.path.exists(source) else _ON_HUB.fullmatch(source)
    name = Path(hub[1] if hub else _PIECE.sub("", source)).name.lower()
    return re.sub(r"[\s@|]+", "-", re.sub(r"[-_.]gguf$", "", name))[:200] or "default"


def find_model(source: str) -> ModelFiles | None:
    """None if it has yet to be downloaded. Once it has been, starting needs no network."""
    if os.path.isfile(source) or not _ON_HUB.fullmatch(source):
        return _local(Path(source).expanduser().absolute())
    if source == starter.REPOSITORY:
        files = ModelFiles((str(starter.starter_path()),))
    else:
        try:
            files = msgspec.json.decode(_receipt(source).read_bytes(), type=ModelFiles)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
    return files if all(map(os.path.exists, filter(None, (*files.weights, files.projector)))) else None


def download_model(source: str) -> None:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        if source == starter.REPOSITORY:
            starter.make_starter()
        else:
            _download(source)
    except SetupError:
        raise
    except GatedRepoError:
        raise SetupError(f"{source} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
    except RepositoryNotFoundError:
        raise SetupError(
            f"{source} is neither a file nor a repository on the hub. For a private one, set HF_TOKEN."
        ) from None
    except Exception as error:  # those of the hub, of its HTTP library and of the disk share no narrower base
        raise SetupError(f"Could not download {source}: {error}") from None


def choose(repository: str, names: Sequence[str], wanted: str | None) -> ModelFiles:
    """Pick from a repository's listing."""
    ggufs = sorted(name for name in names if name.lower().endswith(".gguf"))
    projectors = [name for name in ggufs if "mmproj" in PurePosixPath(name).name.lower()]
    models: dict[str, list[str]] = {}
    for name in ggufs:
        if name not in projectors:
            models.setdefault(_PIECE.sub("", name), []).append(name)
    if not models:
        raise SetupError(f"{repository} has no GGUF file. Such repositories' names usually end in -GGUF.")
    if wanted:
        found = _matching(list(models), wanted)
    else:
        found = next(filter(None, (_matching(list(models), each) for each in PREFERRED)), list(models))
    if len(found) != 1:
        problem = "several models that fit" if found else f"nothing that matches {wanted!r}"
        listing = ", ".join(found or models)
        raise SetupError(f"{repository} has {problem}. Give {repository}:FILE, with one of: {listing}")
    projector = (_matching(projectors, "F16") or projectors or [""])[0]
    return ModelFiles(tuple(models[found[0]]), projector)


def _matching(names: list[str], wanted: str) -> list[str]:
    wanted = _PIECE.sub("", wanted).lower()
    for pattern in (r"^{}$", r"/{}$", r"[-_.]{}\.gguf$", r"(^|[-./]){}[-./]"):
        if found := [name for name in names if re.search(pattern.format(re.escape(wanted)), name.lower())]:
            return found
    return []


def _download(source: str) -> None:
    from huggingface_hub import hf_hub_download, list_repo_files

    repository, _, wanted = source.partition(":")

    def get(name: str) -> str:
        print(f"Downloading {name} from {repository}", file=sys.stderr)
        return os.path.abspath(hf_hub_download(repository, name))

    receipt = _receipt(source)
    with making(receipt):
        chosen = choose(repository, list_repo_files(repository), wanted)
        files = ModelFiles(tuple(map(get, chosen.weights)), chosen.projector and get(chosen.projector))
        receipt.write_bytes(msgspec.json.encode(files))


def _receipt(source: str) -> Path:
    return cache_path("models", f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.json")


def _local(path: Path) -> ModelFiles:
    pieces = [path]
    if split := _PIECE.search(path.name):
        numbers = range(1, int(split[2]) + 1)
        pieces = [path.with_name(_PIECE.sub(f"-{n:05}-of-{split[2]}", path.name)) for n in numbers] or pieces
    for piece in pieces:
        try:
            with piece.open("rb") as file:
                magic = file.read(4)
        except OSError as error:
            hint = "A model is a GGUF file, or owner/repo[:file or quantisation] on the hub."
            raise SetupError(f"{piece}: {error.strerror}. {hint}") from None
        if magic != b"GGUF":
            raise SetupError(f"{piece} is not a GGUF file.")
    return ModelFiles(tuple(map(str, pieces)))
