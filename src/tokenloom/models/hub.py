"""Fetching files from a Hugging Face repo. The hub's client draws the bars and owns the cache.

That cache holds only what was downloaded, which cannot tell what a name means in the whole repo.
So each repo's last listing is saved, and a name is looked up there before the network is used.
"""

import contextlib
import errno
import logging
import re
import uuid
from collections.abc import Iterator
from functools import cached_property
from http.client import responses
from pathlib import Path

import huggingface_hub
import msgspec
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)

from tokenloom.models.cache import cache_folder
from tokenloom.models.gguf_names import Catalog, ends_with
from tokenloom.models.hf_folder import SHARD_INDEX, weight_files
from tokenloom.models.projectors import choose_projector
from tokenloom.protocol.errors import StartupError

_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[^/]+\.jinja")
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)

log = logging.getLogger(__name__)
logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


class _Saved(msgspec.Struct):
    """A repo's last listing, and the stem of the model that its name alone was taken to mean."""

    sizes: dict[str, int] | None = None
    default: str | None = None


class _Failure(msgspec.Struct, frozen=True):
    """Why a request to the hub failed, and what the user can do. `status` is HTTP's, if any."""

    status: int | None
    cause: str
    fix: str

    @property
    def is_temporary(self) -> bool:
        """Whether the hub answered that it cannot serve the request now."""
        return self.status is not None and (self.status in (408, 429) or self.status >= 500)


class Repo:
    """A Hugging Face repo to download from. It is listed only when the cache has no answer."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._saved_path = cache_folder() / "listings" / f"{name}.json"
        self._listing_failure: _Failure | None = None
        try:
            self._saved = msgspec.json.decode(self._saved_path.read_bytes(), type=_Saved)
        except (OSError, ValueError, msgspec.DecodeError):
            self._saved = _Saved()

    def has_gguf(self, quant: str | None) -> bool:
        """Whether the model comes from the repo's GGUF files, and not from its safetensors."""
        if self._known_download(quant):
            return True
        if self._sizes is None:
            return any(catalog.entries for _, catalog in self._snapshots())
        catalog = Catalog(self.name, self._sizes)
        if not {"model.safetensors", SHARD_INDEX}.isdisjoint(self._sizes):
            loadable = [entry for entry in catalog.entries if not entry.is_in_pieces]
            if all(map(catalog.is_plainly_companion, loadable)):
                return any(quant == entry.stem for entry in loadable)
        return bool(catalog.entries)

    def fetch_gguf(self, quant: str | None) -> Path:
        """Returns the first file of the GGUF model for `quant`, downloading it if need be."""
        if path := self._known_download(quant):
            return path
        if self._sizes is None:
            return self._likely_download(quant)
        with self.noting_failed_listing():
            entry = Catalog(self.name, self._sizes).choose(quant)
        path = self._downloaded(entry.stem)
        if path is None:
            try:
                path, *_ = [self._fetch(name) for name in entry.files]
            except StartupError as error:
                raise StartupError(f"{error}{self._downloads_hint()}") from None
        if not quant:
            self._saved.default = entry.stem
            self._save()
        return path

    def fetch_projector(self, model: Path) -> None:
        """Downloads the projector of a model from `fetch_gguf`, if it has one, to lie beside it."""
        snapshot = next((s for s, _ in self._snapshots() if model.is_relative_to(s)), None)
        name = choose_projector(model.name, self._saved.sizes or ())
        if snapshot and name and not (snapshot / name).exists():
            result = self._download(name, revision=snapshot.name)
            if isinstance(result, _Failure):
                log.warning("the model will take no images: %s", self._cannot_fetch(name, result))

    def fetch_tokenizer(self) -> Path:
        """Downloads the config, the tokenizer and any chat templates, and returns their folder."""
        named = filter(_NAMED_TEMPLATE.fullmatch, self._sizes or [_TOOL_TEMPLATE])
        folder = self._fetch("config.json").parent
        self._fetch("tokenizer.json")
        for name in (*_OPTIONAL_FILES, *named):
            self._fetch_if_present(name)
        return folder

    def fetch_weights(self) -> None:
        """Downloads the safetensors files into the folder that `fetch_tokenizer` returns."""
        for name in weight_files(self._fetch_if_present(SHARD_INDEX)):
            self._fetch(name)

    @contextlib.contextmanager
    def noting_failed_listing(self) -> Iterator[None]:
        """Adds to an error that the listing failed, if it did: it may have shown the file."""
        try:
            yield
        except StartupError as error:
            if failure := self._listing_failure:
                raise StartupError(
                    f"{self._cannot_list(failure)}. Without a listing: {error}"
                ) from None
            raise

    @cached_property
    def _sizes(self) -> dict[str, int] | None:
        """Each file's size, from the hub or else the saved listing. None if there is neither."""
        try:
            tree = huggingface_hub.list_repo_tree(self.name, recursive=True)
            files = [file for file in tree if isinstance(file, huggingface_hub.RepoFile)]
        except Exception as error:  # mirrors refuse in many ways, and still serve files by name
            self._listing_failure = _diagnose(error)
        else:
            self._saved.sizes = {file.path: file.size or 0 for file in files}
            self._save()
        return self._saved.sizes

    def _save(self) -> None:
        partial = self._saved_path.with_suffix(f".{uuid.uuid4().hex}.partial")
        with contextlib.suppress(OSError):  # a read-only cache costs only a listing at each start
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(self._saved))
            partial.replace(self._saved_path)

    def _snapshots(self) -> Iterator[tuple[Path, Catalog]]:
        """Yields each cached revision's folder and its GGUF files, newest first."""
        folder = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        for snapshot in sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime):
            files = filter(Path.is_file, snapshot.rglob("*.gguf"))
            sizes = {str(file.relative_to(snapshot)): file.stat().st_size for file in files}
            yield snapshot, Catalog(self.name, sizes)

    def _downloaded(self, stem: str) -> Path | None:
        """Returns the first file of the entry with this stem, if all of it is downloaded."""
        for snapshot, catalog in self._snapshots():
            for entry in catalog.entries:
                if entry.stem == stem and entry.is_complete:
                    return snapshot / entry.files[0]
        return None

    def _known_download(self, quant: str | None) -> Path | None:
        """Returns the download that `quant` is known to mean, without using the network."""
        if not quant:
            return self._downloaded(self._saved.default) if self._saved.default else None
        listed = self._saved.sizes or {}
        if entry := Catalog(self.name, listed).find(quant):
            return self._downloaded(entry.stem)
        # Another program may have downloaded it, or the repo may have dropped it since.
        for snapshot, catalog in self._snapshots():
            entry = catalog.find(quant)
            is_plain = entry and not entry.marks and ends_with(entry, quant)
            if entry and is_plain and entry.is_complete and entry.files[0] not in listed:
                return snapshot / entry.files[0]
        return None

    def _likely_download(self, quant: str | None) -> Path:
        """Returns the download that best fits `quant`, for a repo that was never listed."""
        assert self._listing_failure
        for snapshot, catalog in self._snapshots():
            entry = catalog.find(quant)
            if not entry or not entry.is_complete:
                continue
            if quant == entry.stem or not catalog.is_plainly_companion(entry):
                cause, file = self._listing_failure.cause, entry.files[0]
                log.warning("cannot list %s (%s); using the downloaded %s", self.name, cause, file)
                return snapshot / file
        raise StartupError(self._cannot_list(self._listing_failure) + self._downloads_hint())

    def _downloads_hint(self) -> str:
        entries = (entry for _, catalog in self._snapshots() for entry in catalog.entries)
        names = sorted({f"{self.name}:{entry.stem}" for entry in entries if entry.is_complete})
        return f". Already downloaded: {', '.join(names)}" if names else ""

    def _cannot_list(self, failure: _Failure, also: str = "") -> str:
        fix = failure.fix
        if failure.status and not failure.is_temporary:
            fix += " (a mirror must list files to serve a GGUF repo)"
        return f"cannot list the repo {self.name} ({failure.cause}){also}; {fix}"

    def _fetch_if_present(self, name: str) -> Path | None:
        if self._sizes is not None:
            return self._fetch(name) if name in self._sizes else None
        result = self._download(name)
        # Taking a busy hub's answer for "absent" would convert the model without its template.
        if isinstance(result, _Failure) and result.is_temporary:
            raise self._cannot_fetch(name, result)
        return result if isinstance(result, Path) else None

    def _fetch(self, name: str) -> Path:
        result = self._download(name)
        if isinstance(result, _Failure):
            raise self._cannot_fetch(name, result)
        return result

    def _download(self, name: str, revision: str | None = None) -> Path | _Failure:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=revision))
        except Exception as error:  # the hub's client has no common base for its failures
            return _diagnose(error)

    def _cannot_fetch(self, name: str, failure: _Failure) -> StartupError:
        listing = self._listing_failure
        if listing == failure:
            return StartupError(self._cannot_list(failure))
        if listing and failure.status == 404:  # with a listing, it might not have been asked for
            return StartupError(self._cannot_list(listing, also=f", and it has no {name}"))
        return StartupError(
            f"cannot fetch {name} from the repo {self.name} ({failure.cause}); {failure.fix}"
        )


def _diagnose(error: BaseException) -> _Failure:
    """Puts an exception of the hub's client into the user's terms."""
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, OfflineModeIsEnabled):
        return _Failure(None, "HF_HUB_OFFLINE is set", "unset it, or give a local path")
    if not isinstance(error, HfHubHTTPError):
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:120]
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            return _Failure(None, cause, "free some space or set HF_HOME")
        return _Failure(None, cause, "check the network and HF_ENDPOINT, or give a local path")
    status = error.response.status_code
    if isinstance(error, GatedRepoError):
        return _Failure(status, "it is gated", "accept its terms on Hugging Face and set HF_TOKEN")
    if status == 429:
        fix = "wait a few minutes, or set HF_TOKEN for a higher rate limit"
    elif status == 408 or status >= 500:
        fix = "try again later, or give a local path"
    else:
        fix = "check the name and HF_TOKEN, or give a local path"
    return _Failure(status, f"HTTP {status} {responses.get(status, '')}".strip(), fix)
