"""From the MODEL that a user types to files on disk."""

import re
from pathlib import Path

from tokenloom.models.llama.header import check_complete, without_tensors
from tokenloom.models.parts import model_parts
from tokenloom.models.tokenizer import GgufVocabulary, TokenizerFolder, TokenizerSource
from tokenloom.protocol.errors import StartupError

_REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve_model(model: str, with_projector: bool = False) -> Path:
    """Returns the model's GGUF file (the first, if split), downloaded and converted as needed.

    `with_projector`, any that its repo has for it is downloaded too.
    """
    source, quant = _parse(model)
    parts = model_parts(_gguf_for(source, quant))
    for part in parts:
        check_complete(part)
    if with_projector and isinstance(source, str):
        from tokenloom.models.hub import Repo

        Repo(source).fetch_projector(parts[0])
    return parts[0]


def resolve_tokenizer(model: str) -> TokenizerSource:
    """Returns the source of the model's tokenizer, downloaded as needed.

    A safetensors model's weights are neither fetched nor read.
    """
    source, quant = _parse(model)
    if isinstance(source, str):
        from tokenloom.models.hub import Repo

        repo = Repo(source)
        if not repo.has_gguf(quant):
            return TokenizerFolder(str(repo.fetch_tokenizer()))
    elif (source / "tokenizer.json").is_file():
        return TokenizerFolder(str(source))
    elif source.is_file():
        return GgufVocabulary(without_tensors(model_parts(source)[0]))
    return GgufVocabulary(without_tensors(resolve_model(model)))


def _parse(model: str) -> tuple[Path | str, str | None]:
    """Splits MODEL into a local path or a repo's name, and the quantisation after any colon."""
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


def _gguf_for(source: Path | str, quant: str | None) -> Path:
    if isinstance(source, Path) and not source.is_dir():
        if quant:
            raise StartupError(f"{source} is served as it is; leave out :{quant}")
        return source
    from tokenloom.models import fetch  # only now, because a worker would keep its libraries

    if isinstance(source, Path):
        return fetch.from_folder(source, quant)
    return fetch.from_repo(source, quant)
