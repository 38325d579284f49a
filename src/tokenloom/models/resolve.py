"""From the MODEL that a user types to files on disk."""

import re
from pathlib import Path

from tokenloom.models import cache, hub
from tokenloom.models.convert.llama import DEFAULT_QUANT, check_convertible, check_quant, convert
from tokenloom.models.llama.header import check_complete, model_parts, without_tensors
from tokenloom.models.tokenizer import GgufVocabulary, TokenizerFolder, TokenizerSource
from tokenloom.protocol.errors import StartupError

_REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve_model(model: str) -> Path:
    """The model's GGUF file (the first, if split), downloaded and converted as needed."""
    source, quant = _parse(model)
    path = _from_disk(source, quant) if isinstance(source, Path) else _from_repo(source, quant)
    parts = model_parts(path)
    for part in parts:
        check_complete(part)
    return parts[0]


def resolve_tokenizer(model: str) -> TokenizerSource:
    """The model's tokenizer. A safetensors model's weights are neither fetched nor read."""
    source, _ = _parse(model)
    if isinstance(source, str):
        repo = hub.Repo(source)
        if not repo.has_gguf:
            return TokenizerFolder(str(repo.fetch_tokenizer()))
    elif (source / "tokenizer.json").is_file():
        return TokenizerFolder(str(source))
    elif source.is_file():
        return GgufVocabulary(without_tensors(model_parts(source)[0]))
    return GgufVocabulary(without_tensors(resolve_model(model)))


def _parse(model: str) -> tuple[Path | str, str | None]:
    """A local path or a repo's name, and the quantisation after any colon."""
    name, colon, quant = model.rpartition(":")
    if not colon or Path(model).expanduser().exists():
        name, quant = model, ""
    path = Path(name).expanduser()
    if name and path.exists():
        return path, quant or None
    if name.endswith(".gguf") or not _REPO_NAME.fullmatch(name):
        raise StartupError(
            f"the model {model!r} does not exist; give a GGUF file, a folder or a repo (owner/name)"
        )
    return name, quant or None


def _from_disk(path: Path, quant: str | None) -> Path:
    if not path.is_dir():
        if quant:
            raise StartupError(f"{path} is served as it is; leave out :{quant}")
        return path
    if not (path / "config.json").exists():
        raise StartupError(f"{path} has no config.json; give a safetensors folder or a GGUF file")
    checked = check_quant(quant)
    target = cache.path_for_folder(path, checked)
    return cache.create_once(target, lambda file: convert(path, file, checked, path.resolve().name))


def _from_repo(name: str, quant: str | None) -> Path:
    converted = cache.path_for_repo(name, (quant or DEFAULT_QUANT).upper())
    if converted.is_file():
        return converted
    if quant and (downloaded := hub.cached_gguf(name, quant)):
        return downloaded
    repo = hub.Repo(name)
    if repo.has_gguf:
        return repo.fetch_gguf(quant)
    folder = repo.fetch_tokenizer()
    checked = check_quant(quant)
    check_convertible(folder)
    repo.fetch_weights()
    return cache.create_once(converted, lambda file: convert(folder, file, checked, name))
