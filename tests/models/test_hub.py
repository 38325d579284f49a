import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import pytest
from huggingface_hub import errors

from tests.models.listings import split
from tests.support.tiny_models import write_gguf, write_llama_folder
from tokenloom.models.fetch import from_repo
from tokenloom.models.hub import Repo
from tokenloom.models.projectors import projector_beside
from tokenloom.models.resolve import resolve_tokenizer
from tokenloom.models.tokenizer import GgufVocabulary, TokenizerFolder
from tokenloom.protocol.errors import StartupError

REPO = "owner/m"
OFFLINE = errors.OfflineModeIsEnabled("offline")


def http_error(status, kind=errors.HfHubHTTPError):
    return kind("refused", response=SimpleNamespace(status_code=status, headers={}, request=None))


class Client:
    """Stands in for the hub's client: it serves a folder, and keeps a cache of the same layout."""

    def __init__(self, folder):
        self.root, self.cache = folder / "repo", folder / "hf"
        self.snapshot = self.cache / "models--owner--m/snapshots/0"
        self.listing_error = self.download_error = None
        self.file_errors, self.requests = {}, []
        self.root.mkdir()

    def publish(self, *names, text="x"):
        for name in names:
            (self.root / name).parent.mkdir(exist_ok=True)
            (self.root / name).write_text(text)

    def fail(self, error):
        self.listing_error = self.download_error = error

    def list_repo_tree(self, repo, recursive):
        self.requests.append("listing")
        if self.listing_error:
            raise self.listing_error
        for path in filter(Path.is_file, self.root.rglob("*")):
            name = str(path.relative_to(self.root))
            yield huggingface_hub.RepoFile(path=name, size=path.stat().st_size, oid="0")

    def hf_hub_download(self, repo, name, revision=None):
        assert revision in (None, self.snapshot.name)
        self.requests.append(name)
        source, target = self.root / name, self.snapshot / name
        error = self.download_error or self.file_errors.get(name)
        if not error and source.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
        if not target.exists():
            raise errors.LocalEntryNotFoundError("not cached") from error or http_error(404)
        return str(target)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    client = Client(tmp_path)
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(client.cache))
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", client.list_repo_tree)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", client.hf_hub_download)
    return client


def pull(quant=None):
    return from_repo(REPO, quant).name


def test_only_one_form_of_a_model_is_downloaded(hub):
    parts = split("m-q4_k_m", 2)
    hub.publish("m-q4_k_m.gguf", *parts)
    assert pull() == parts[0]
    assert hub.requests == ["listing", *parts]


def test_a_projector_comes_with_its_model_once_and_its_loss_is_only_a_warning(hub, caplog):
    hub.publish("m-Q8_0.gguf", "mmproj-m-f16.gguf", "mmproj-m-Q8_0.gguf")
    model = from_repo(REPO, None)
    hub.fail(OFFLINE)
    Repo(REPO).fetch_projector(model)
    assert "will take no images" in caplog.text and not projector_beside(model)
    hub.fail(None)
    hub.requests.clear()
    for _ in range(2):
        Repo(REPO).fetch_projector(model)
    assert hub.requests == [projector_beside(model).name] == ["mmproj-m-f16.gguf"]


def test_a_name_keeps_its_file_without_the_network_and_when_the_repo_grows(hub):
    hub.publish("m-Q8_0.gguf", "m-Q2_K.gguf")
    assert pull() == "m-Q8_0.gguf"
    hub.publish("m-Q4_K_M.gguf")
    assert pull("Q4_K_M") == "m-Q4_K_M.gguf"
    hub.requests.clear()
    assert (pull(), pull("Q8_0")) == ("m-Q8_0.gguf", "m-Q8_0.gguf")
    assert not hub.requests


@pytest.mark.parametrize("quant", [None, "Q4_K_M"])
@pytest.mark.parametrize("other", ["m-Q8_0", "m-UD-Q4_K_M", "m-Q4_K_M-imat", "mtp-m-Q4_K_M"])
def test_another_download_does_not_stand_in_for_the_file_that_a_name_means(hub, other, quant):
    hub.publish("m-Q4_K_M.gguf", f"{other}.gguf")
    pull(other)
    hub.fail(OFFLINE)
    with pytest.raises(StartupError, match=f"HF_HUB_OFFLINE.*Already downloaded: {REPO}:{other}$"):
        pull(quant)
    hub.fail(None)
    assert pull(quant) == "m-Q4_K_M.gguf"


def test_a_download_outlives_its_file_in_the_repo(hub):
    hub.publish("m-Q4_0.gguf", "m-Q8_0.gguf")
    pull("Q4_0")
    (hub.root / "m-Q4_0.gguf").unlink()
    assert (pull("Q8_0"), pull("Q4_0")) == ("m-Q8_0.gguf", "m-Q4_0.gguf")


def test_the_default_is_found_offline_if_it_was_pulled_by_its_quant(hub):
    hub.publish("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    pull("Q8_0")
    pull("Q4_K_M")
    hub.fail(OFFLINE)
    assert pull() == "m-Q4_K_M.gguf"


def test_another_programs_download_is_the_default_only_offline_and_with_a_warning(hub, caplog):
    hub.publish("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    hub.hf_hub_download(REPO, "m-Q8_0.gguf")
    assert pull("Q8_0") == "m-Q8_0.gguf"
    assert "listing" not in hub.requests
    hub.fail(OFFLINE)
    assert pull() == "m-Q8_0.gguf"
    assert "using the downloaded m-Q8_0.gguf" in caplog.text
    hub.fail(None)
    assert pull() == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("quant", [None, "Q8_0"])
@pytest.mark.parametrize("name", ["eagle3-m-Q8_0.gguf", "m-Q8_0-00001-of-00002.gguf"])
def test_a_cached_head_or_part_is_not_the_model(hub, name, quant):
    hub.publish(name)
    hub.hf_hub_download(REPO, name)
    hub.fail(OFFLINE)
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE is set"):
        pull(quant)


@pytest.mark.parametrize("quant", ["", ":Q8_0"])
def test_a_cached_gguf_repo_gives_its_tokenizer_offline(hub, quant):
    write_gguf(hub.root / "m-Q8_0.gguf", "llama")
    pull()
    hub.fail(OFFLINE)
    assert isinstance(resolve_tokenizer(REPO + quant), GgufVocabulary)


def test_a_damaged_or_unwritable_saved_listing_is_done_without(hub, tmp_path):
    hub.publish("m-Q8_0.gguf")
    pull()
    saved = tmp_path / "cache/models-v1/listings/owner/m.json"
    assert saved.read_text() == '{"sizes":{"m-Q8_0.gguf":1},"default":"m-Q8_0"}'
    saved.write_text('{"sizes":')
    assert pull() == "m-Q8_0.gguf"
    shutil.rmtree(saved.parent)
    saved.parent.touch()
    assert pull() == "m-Q8_0.gguf"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(429), r"HTTP 429 Too Many Requests.*wait a few minutes, or set HF_TOKEN"),
        (http_error(503), r"HTTP 503.*try again later"),
        (http_error(401), r"HTTP 401.*check the name and HF_TOKEN"),
        (http_error(403), r"HTTP 403.*a mirror must list files"),
        (http_error(403, errors.GatedRepoError), r"gated.*accept its terms"),
        (ConnectionError("no route"), r"no route.*check the network"),
        (OFFLINE, r"HF_HUB_OFFLINE is set.*unset it"),
    ],
)
@pytest.mark.parametrize("served", [None, (), ("config.json",), ("config.json", "tokenizer.json")])
def test_a_failed_listing_is_named_with_its_fix(hub, error, message, served):
    hub.publish("m-Q4_K_M.gguf", *served or (), text="{}")
    hub.listing_error = error
    hub.download_error = error if served is None else None
    with pytest.raises(StartupError, match=f"^cannot list the repo {REPO} .*{message}"):
        pull("Q4_K_M")


def test_a_full_disk_is_not_blamed_on_the_network(hub):
    hub.publish("m-Q8_0.gguf")
    hub.download_error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(StartupError, match=r"cannot fetch m-Q8_0\.gguf.*free some space"):
        pull()


def test_a_busy_mirror_is_not_taken_to_lack_the_template(hub):
    hub.publish("config.json", "tokenizer.json", "chat_template.jinja")
    hub.listing_error, hub.file_errors = http_error(403), {"chat_template.jinja": http_error(429)}
    with pytest.raises(StartupError, match=r"cannot fetch chat_template\.jinja.*429"):
        Repo(REPO).fetch_tokenizer()


@pytest.mark.parametrize("name", ["imatrix.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf"])
def test_a_companion_does_not_hide_a_repos_safetensors(hub, name):
    write_llama_folder(hub.root)
    hub.publish(name)
    assert isinstance(resolve_tokenizer(REPO), TokenizerFolder)
    assert pull(name.removesuffix(".gguf")) == name


@pytest.mark.parametrize("listing_error", [None, http_error(403)])
@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"},
        {"chat_template.json": '{"chat_template": [{"name": "tool_use", "template": "tools"}]}'},
    ],
)
def test_named_templates_are_downloaded(hub, files, listing_error):
    hub.publish("config.json", "tokenizer.json", text="{}")
    hub.publish("tokenizer_config.json", text='{"add_bos_token": true}')
    for name, text in files.items():
        hub.publish(name, text=text)
    hub.listing_error = listing_error
    templates = gguf.SpecialVocab(Repo(REPO).fetch_tokenizer()).chat_template
    assert {"name": "tool_use", "template": "tools"} in templates
