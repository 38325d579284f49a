"""Fetching files from a Hugging Face repo. The hub's client draws the bars and owns the cache."""

import logging
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.constants import HF_HUB_CACHE
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from tokenloom.models.hf_folder import SHARD_INDEX, weight_files
from tokenloom.protocol.errors import StartupError

_COMPANIONS = (
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
)
_SPLIT_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")

logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


class Repo:
    """A Hugging Face repo to download from. `files` is None if it could not be listed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.files: list[str] | None
        try:
            self.files = list(huggingface_hub.list_repo_files(name))
        except Exception:  # mirrors refuse listings in many ways, and still serve files by name
            self.files = None

    @property
    def has_gguf(self) -> bool:
        """Whether the repo's listing has a GGUF file, which is False without a listing."""
        return any(name.endswith(".gguf") for name in self.files or ())

    def fetch_gguf(self, quant: str | None) -> Path:
        """Downloads every part of the GGUF model for `quant`, and returns the first one's path.

        Without `quant`, it takes the only model, or else Q4_K_M, or else Q8_0.
        """
        models = _gguf_models(self.files or [])
        parts = _choose(models, quant)
        if parts is None:
            wanted = f"no single {quant} file" if quant else "several GGUF files"
            raise StartupError(
                f"{self.name} has {wanted}; write {self.name}:QUANT with the end of one of these "
                f"names: {', '.join(models)}"
            )
        paths = [self._fetch(name) for name in parts]
        return paths[0]

    def fetch_tokenizer(self) -> Path:
        """Downloads the config, the tokenizer and any chat template, and returns their folder."""
        folder = self._fetch("config.json").parent
        self._fetch("tokenizer.json")
        for name in _COMPANIONS:
            self._fetch_if_present(name)
        return folder

    def fetch_weights(self) -> None:
        """Downloads the safetensors files into the folder that `fetch_tokenizer` returns."""
        for name in weight_files(self._fetch_if_present(SHARD_INDEX)):
            self._fetch(name)

    def _fetch_if_present(self, name: str) -> Path | None:
        if self.files is not None:
            return self._fetch(name) if name in self.files else None
        try:
            return self._fetch(name)
        except StartupError:
            return None

    def _fetch(self, name: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except GatedRepoError:
            raise StartupError(
                f"{self.name} is gated; accept its terms on huggingface.co and set HF_TOKEN"
            ) from None
        except Exception as error:  # the hub's client has no common base for its failures
            cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
            reason = (str(cause).strip() or type(cause).__name__).splitlines()[0][:120]
            raise StartupError(
                f"cannot fetch {name} from the repo {self.name} ({reason}); check the name, the "
                "network and HF_TOKEN, or give a local path"
            ) from None


def cached_gguf(repo: str, quant: str) -> Path | None:
    """Returns a finished download of the repo's `quant`, if any, without using the network."""
    folder = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    for snapshot in sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime):
        names = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf")]
        parts = _choose(_gguf_models(names), quant)
        if parts:
            total = re.search(r"-of-(\d{5})\.gguf$", parts[0])
            if len(parts) == (int(total[1]) if total else 1):
                return snapshot / parts[0]
    return None


def _gguf_models(files: list[str]) -> dict[str, list[str]]:
    """Groups the GGUF files into models by their common stem, leaving out vision projectors."""
    models: dict[str, list[str]] = {}
    for name in sorted(files):
        if name.endswith(".gguf") and "mmproj" not in name.lower():
            models.setdefault(_SPLIT_SUFFIX.sub("", name), []).append(name)
    return models


def _choose(models: dict[str, list[str]], quant: str | None) -> list[str] | None:
    if quant is None:
        if len(models) == 1:
            return next(iter(models.values()))
        return next(filter(None, (_choose(models, each) for each in _PREFERRED_QUANTS)), None)
    ending = re.compile(rf"(^|[-./]|(?<!\d)_){re.escape(quant)}$", re.IGNORECASE)
    matches = [parts for stem, parts in models.items() if ending.search(stem)]
    return matches[0] if len(matches) == 1 else None
