"""From a model's source, a GGUF path or `owner/repo[:file or quantisation]`, to files on this machine."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec

from llm_server.embedded import starter
from llm_server.embedded.cache_folder import cache_path, creation_lock
from llm_server.errors import SetupError

PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q8_0")
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?::(.+))?")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_DRAFT = re.compile(r"(^|[-_.])(eagle3?|mtp|dflash|dspark)[-_.]", re.IGNORECASE)  # for speculative decoding
_QUANTISATION = re.compile(r"(?<![a-z])(i?q\d|b?f16|f32)", re.IGNORECASE)


class ModelFiles(msgspec.Struct, frozen=True):
    weights: tuple[str, ...]  # llama-server is given the first shard, and finds the others beside it
    projector: str = ""  # for images
    version: int = 1


def model_name(source: str) -> str:
    hub = None if os.path.exists(source) else _ON_HUB.fullmatch(source)
    name = Path(hub[1] if hub else _SHARD.sub("", source)).name.lower()
    return re.sub(r"[\s@|]+", "-", re.sub(r"[-_.]gguf$", "", name))[:200] or "default"


def models_in(folder: str) -> dict[str, str]:
    """The models in a folder and its subfolders, by name. Files that only go with a model are left out."""
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise SetupError(f"--models-dir: {root} is not a folder.")
    paths = [str(path) for path in root.rglob("*") if path.suffix.lower() == ".gguf" and path.is_file()]
    usable = [
        path
        for path in paths
        if not _is_sidecar(path) and not re.search(r"^\.|mmproj", Path(path).name, re.I)
    ]
    found: dict[str, str] = {}
    for first, *_ in _one_copy_each(sorted(usable)).values():
        name = model_name(first)
        if name in found:  # as when each model has a folder, and the same file name in it
            name = model_name(str(root / "-".join(Path(first).relative_to(root).parts)))
        found[name] = first
    if not found:
        raise SetupError(f"--models-dir: {root} has no GGUF file of a model.")
    return found


def find_model(source: str) -> ModelFiles | None:
    """A model's local files, or None if it has yet to be downloaded. This never uses the network."""
    if os.path.isfile(source) or not _ON_HUB.fullmatch(source):
        return _local(Path(source).expanduser().absolute())
    if source == starter.REPOSITORY:
        files = ModelFiles((str(starter.starter_path()),))
    else:
        try:
            files = msgspec.json.decode(_manifest_path(source).read_bytes(), type=ModelFiles)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        if _is_sidecar(files.weights[0]) and not _names(source.partition(":")[2], files.weights[0]):
            return None  # Version 0.1.0 could mistake one for the model.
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
    except Exception as error:  # hub, HTTP and disk errors share no narrower base class
        raise SetupError(f"Could not download {source}: {error}") from None


def choose(repository: str, names: Sequence[str], wanted: str | None) -> ModelFiles:
    """Pick the weights and the image projector from a repository's file names."""
    ggufs = sorted(name for name in names if name.lower().endswith(".gguf"))
    projectors = [name for name in ggufs if "mmproj" in PurePosixPath(name).name.lower()]
    usable = [name for name in ggufs if name not in projectors]
    named = [name for name in usable if _names(wanted or "", name)]
    models = _one_copy_each(named or [name for name in usable if not _is_sidecar(name)])
    if not models:
        raise SetupError(
            f"{repository} has no GGUF file of a model. Such repositories' names usually end in -GGUF."
        )
    if wanted:
        found = _matching(list(models), wanted)
    else:
        found = next(filter(None, (_matching(list(models), each) for each in PREFERRED)), list(models))
    # A model's name may have a draft's word inside it, so such a file only loses to one that has none.
    found = [name for name in found if not _DRAFT.search(PurePosixPath(name).name)] or found
    if len(found) != 1:
        problem = "several models that fit" if found else f"nothing that matches {wanted!r}"
        listing = ", ".join(found or models)
        raise SetupError(f"{repository} has {problem}. Give {repository}:FILE, with one of: {listing}")
    projector = (_matching(projectors, "F16") or projectors or [""])[0]
    return ModelFiles(tuple(models[found[0]]), projector)


def _is_sidecar(path: str) -> bool:
    """Whether it is a draft model or an importance matrix, which only goes with a model."""
    name = PurePosixPath(path).name
    return bool(_DRAFT.match(name) or ("imatrix" in name.lower() and not _QUANTISATION.search(name)))


def _names(wanted: str, path: str) -> bool:
    """Whether `wanted` is the file's name, or that of another of its shards."""
    wanted, path = (_SHARD.sub(r"-of-\2", each).lower() for each in (wanted, path))
    return f"/{path}".endswith(f"/{wanted}")


def _one_copy_each(names: list[str]) -> dict[str, list[str]]:
    """Each model's files, by its path without shard numbers. Of several copies, that in the fewest files."""
    copies: dict[tuple[str, str], list[str]] = {}
    for name in names:
        shard = _SHARD.search(name)
        copies.setdefault((shard[2] if shard else "", _SHARD.sub("", name)), []).append(name)
    whole = {PurePosixPath(model).name for shards, model in copies if not shards}
    models: dict[str, list[str]] = {}
    for (shards, model), files in sorted(copies.items()):
        if not (shards and PurePosixPath(model).name in whole):
            models.setdefault(model, files)
    return dict(sorted(models.items()))


def _matching(names: list[str], wanted: str) -> list[str]:
    wanted = _SHARD.sub("", wanted).lower()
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

    manifest = _manifest_path(source)
    with creation_lock(manifest):
        chosen = choose(repository, list_repo_files(repository), wanted)
        files = ModelFiles(tuple(map(get, chosen.weights)), chosen.projector and get(chosen.projector))
        manifest.write_bytes(msgspec.json.encode(files))


def _manifest_path(source: str) -> Path:
    return cache_path("models", f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.json")


def _local(path: Path) -> ModelFiles:
    shards = [path]
    if split := _SHARD.search(path.name):
        numbers = range(1, int(split[2]) + 1)
        shards = [path.with_name(_SHARD.sub(f"-{n:05}-of-{split[2]}", path.name)) for n in numbers] or shards
    for shard in shards:
        try:
            with shard.open("rb") as file:
                magic = file.read(4)
        except OSError as error:
            hint = "A model is a GGUF file, or owner/repo[:file or quantisation] on the hub."
            raise SetupError(f"{shard}: {error.strerror}. {hint}") from None
        if magic != b"GGUF":
            raise SetupError(f"{shard} is not a GGUF file.")
    return ModelFiles(tuple(map(str, shards)))
