"""Finding a model's multimodal projector among the files beside it, from their names.

One folder may hold many models, and another model's projector can load and see nonsense. So a
projector is taken only if its name is the model's, or if the folder has no other model.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

_MARK = "mmproj"
_SPLIT = re.compile(r"-\d{5}-of-\d{5}$")
_QUANT = re.compile(
    r"(?<![a-z0-9])(?:[it]?q|bf|f|(?:mx|nv)?fp)\d{1,2}(?:_[a-z0-9]{1,3})*(?![a-z0-9])"
)
_FILLERS = frozenset({_MARK, "model", "ggml", "gguf", "text", "ud", "i1", "imat", "imatrix"})
_PREFERRED = ("f16", "bf16", "q8_0", "f32")  # our kernels are quickest with the first


def choose_projector(model: str, files: Iterable[str]) -> str | None:
    """Returns the model's projector among a folder's or a repo's files, if it is plain which."""
    named = {name: _words(name) for name in files if name.lower().endswith(".gguf")}
    projectors = [name for name in named if _MARK in PurePath(name).name.lower()]
    own = _words(model)
    is_alone = all(words <= own for name, words in named.items() if name not in projectors)
    fitting = [name for name in projectors if is_alone or (own and named[name] == own)]
    if is_alone and len({named[name] for name in fitting}) > 1:
        fitting = [name for name in fitting if named[name] == own]
    return min(fitting, key=_preference, default=None)


def projector_beside(model: Path) -> Path | None:
    """Returns the model's projector in its folder or, for one in a folder of parts, just above."""
    is_split = bool(_SPLIT.search(model.stem))
    for folder in model.absolute().parents[: 1 + is_split]:
        if name := choose_projector(model.name, (each.name for each in folder.glob("*"))):
            return folder / name
    return None


def _words(name: str) -> frozenset[str]:
    """Returns the words of a file's name that say which model it is of."""
    stem = _QUANT.sub("", _SPLIT.sub("", PurePath(name).stem.lower()))
    return frozenset(re.findall("[a-z0-9]+", stem)) - _FILLERS


def _preference(name: str) -> tuple[int, str]:
    quants = _QUANT.findall(name.lower())
    return next((n for n, q in enumerate(_PREFERRED) if q in quants), len(_PREFERRED)), name
