"""Reading a cluster file."""

import hashlib
from dataclasses import fields
from pathlib import Path

import pytest

from tokenloom.cli import build_app
from tokenloom.launch.cluster_file.reader import read_cluster_file
from tokenloom.launch.file_supervisor import check_servable
from tokenloom.protocol.codec import encode
from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.rules import ModelRule, TenantRule, credential
from tokenloom.protocol.transport.keys import generate_keys
from tokenloom.worker.config import WorkerConfig

CLEAN = """
max_seqs = 8

[models.chat]
source = "HuggingFaceTB/SmolLM2-360M-Instruct"
workers = 2
aliases = ["gpt-4o-mini"]

[models.large]
source = "models/large.gguf"
load = "on-demand"
idle_seconds = 30
max_seqs = 2
reasoning = "off"

[tenants.search]
keys = ["s3cret"]
weight = 2
tokens_per_minute = 100_000
"""
MODEL = '[models.chat]\nsource = "a.gguf"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, **given):
        (tmp_path / "cluster.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_cluster_file(tmp_path / "cluster.toml", given)

    return read


def test_a_file_gives_models_and_tenants(read, tmp_path):
    file = read(CLEAN)
    chat, large = file.models.values()
    assert (chat.keys.source, chat.keys.workers) == ("HuggingFaceTB/SmolLM2-360M-Instruct", 2)
    assert (large.keys.source, large.keys.idle_seconds) == (f"{tmp_path}/models/large.gguf", 30)
    assert chat.worker == WorkerConfig(name="chat", max_seqs=8)
    assert large.worker == WorkerConfig(name="large", max_seqs=2, reasoning="off")
    assert file.rules.models == {
        "chat": ModelRule(("gpt-4o-mini",)),
        "large": ModelRule(is_on_demand=True),
    }
    search = TenantRule((credential(b"s3cret"),), weight=2, tokens_per_minute=100_000)
    assert file.rules.tenants == {"search": search}
    assert b"s3cret" not in encode(file.rules)


@pytest.mark.parametrize(
    "text",
    [
        "version = 1\n" + CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# Our cluster\n\n\n" + CLEAN.replace(" = ", "\t=  ") + "\n\n",
        CLEAN.replace("max_seqs", "max-seqs").replace("idle_seconds", "Idle-Seconds"),
        CLEAN.replace("[models.", "[Models.").replace("[tenants.", "[TENANTS."),
        CLEAN.replace("on-demand", "On_Demand").replace('"off"', "false"),
        CLEAN.replace('["gpt-4o-mini"]', '"gpt-4o-mini"').replace("aliases", "alias"),
        CLEAN.replace("source", "model").replace("workers = 2", 'workers = "2"'),
        CLEAN.replace('["s3cret"]', '" s3cret "'),
        CLEAN.replace("s3cret", "SHA256:" + hashlib.sha256(b"s3cret").hexdigest().upper()),
    ],
)
def test_a_file_as_people_write_it_reads_as_the_clean_one(read, text):
    assert read(text) == read(CLEAN)


def test_every_flag_of_serve_has_a_key(read):
    flags = {each.field_info.name for each in build_app()["serve"].assemble_argument_collection()}
    groups = {"frontend", "routing", "settings", "logs", "config"}
    assert flags > {field.name for field in fields(WorkerConfig)}
    for flag in flags - groups:
        with pytest.raises(
            StartupError, match=r"must be|table"
        ):  # and not that there is no such key
            read(f"{flag} = 1979-05-27\n{MODEL}")


def test_a_flag_beats_a_models_table_and_that_beats_the_top(read):
    file = read("port = 1\nthreads = 3\n" + CLEAN, max_seqs=5, port=2)
    assert [each.worker.max_seqs for each in file.models.values()] == [5, 5]
    assert (file.frontend.port, file.models["large"].worker.threads) == (2, 3)
    assert list(read(CLEAN, source="other/tiny.gguf").models) == ["tiny"]


def test_paths_are_relative_to_the_file(read, tmp_path):
    (tmp_path / "owner/folder").mkdir(parents=True)
    generate_keys(tmp_path / "keys", 0)
    file = read("""
        key = "keys/cluster.key"
        kv_disk = "~/kv"
        [models.a]
        source = "owner/folder:F16"
        chat_template = "chatml"
        draft = "owner/repo"
        mmproj = "none"
        lora = { sql = "sql.gguf" }
        chat_template_kwargs = { tone = "dry" }
        [models.b]
        source = "/b.gguf"
        chat_template = "b.jinja"
        mmproj = "mmproj.gguf"
        lora = "style.gguf:0.5"
        tensor_split = [3, 1]
    """)
    a, b = (each.worker for each in file.models.values())
    sources = [each.keys.source for each in file.models.values()]
    assert sources == [f"{tmp_path}/owner/folder:F16", "/b.gguf"]
    assert (a.chat_template, a.draft, a.mmproj) == (Path("chatml"), "owner/repo", "none")
    assert (a.kv_disk, a.template_args) == (Path.home() / "kv", '{"tone":"dry"}')
    assert (b.chat_template, b.mmproj) == (tmp_path / "b.jinja", f"{tmp_path}/mmproj.gguf")
    assert a.adapters + b.adapters == [
        ("sql", tmp_path / "sql.gguf", 0),
        ("style", tmp_path / "style.gguf", 0.5),
    ]
    assert (file.key.is_clusters, b.gpu_shares) == (True, [3, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "wrokers = 2", r"\[models.chat\]: there is no key 'wrokers'; .* is workers"),
        ("prot = 1\n" + MODEL, "there is no key 'prot'; the nearest is port"),
        ("[tenant.a]\n" + MODEL, "there is no key 'tenant'; the nearest is tenants"),
        ('[model.a]\nsource = "a"', r"the nearest is \[models.NAME\]"),
        ('[[models]]\nsource = "a"', r"such as \[models.NAME\]"),
        (MODEL + "port = 1", "port does not belong here; put it at the top"),
        (MODEL + "weight = 1", r"put it under \[tenants.NAME\]"),
        (MODEL + 'workers = "two"', 'workers must be a whole number, not "two"'),
        (MODEL + "workers = 0", "workers must be a whole number of at least 1, not 0"),
        (MODEL + "prefill_workers = 1", "prefill_workers are some of the workers, so give at"),
        (MODEL + "idle_seconds = nan", "idle_seconds must be a number"),
        (MODEL + 'load = "lazy"', 'load must be "always" or "on-demand", not "lazy"'),
        (MODEL + "max_seqs = 999", r"\[models.chat\]: max_seqs must be from 1 to 256"),
        (MODEL + "max_seqs = 1\nmax-seqs = 2", "max_seqs is given twice"),
        ("[models.chat]", "needs a name, and a source"),
        ('[models.qwen2.5]\nsource = "a"', r'needs quotes, as in \[models."qwen2.5"\]'),
        (MODEL + '[models.b]\nsource = "b"\naliases = "chat"', "answers to 'chat' too"),
        ('alias = "x"\n' + MODEL + '[models.b]\nsource = "b"', "alias cannot be the same for all"),
        ("version = 2\n" + MODEL, "it has version 2, and this release reads version 1"),
        ("[models.chat]\nsource = “a”", "it is not TOML: .*line 2.*left double quotation mark"),
        ("[models.chat]\nsource =\xa0'a'", "remove the no-break space there"),
        ("[models.chat]\nsource = a.gguf", "text goes in double quotes"),
        (MODEL.encode("utf-16"), "it is not in UTF-8"),
        ("#" * (5 << 20), "over the limit"),
        ("", "has no model"),
        ('host = "0.0.0.0"\n' + MODEL, "anybody who can reach"),
        ('tls_cert = "a.pem"\n' + MODEL, "go together"),
        ('api_key = " "\n' + MODEL, "api_key is empty"),
        (MODEL + '[tenants.a]\nmodels = ["caht"]', "no model's own name; the nearest is chat"),
        (MODEL + "[tenants.a]\nweight = 0", "weight must be a number of at least 0.001"),
        (MODEL + '[tenants."a b"]', "a name has up to 64 letters"),
        (MODEL + '[tenants.a]\nkeys = [""]', "a key is empty"),
        (MODEL + '[tenants.a]\nkey = "s3cret"', "the nearest is keys"),
        (MODEL + '[tenants.a]\nkeys = ["s3cret", 1]', "keys must be a list of texts"),
        (MODEL + '[tenants.a]\nkeys = ["sha256:s3cret"]', "64 hexadecimal digits"),
        (MODEL + '[tenants.a]\nclient_keys = ["s3cret"]', "40 characters"),
        ('api_key = "s3cret"\n[tenants.a]\nkeys = "s3cret"', "api_key has one of its keys too"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_mistake_names_its_place_and_the_fix_and_never_a_key(read, text, message):
    with pytest.raises(StartupError, match=message) as caught:
        check_servable(read(text))
    assert "s3cret" not in str(caught.value)


def test_the_example_can_be_served():
    file = read_cluster_file(Path(__file__).parents[2] / "examples/cluster.toml")
    check_servable(file)
    assert [each.is_on_demand for each in file.rules.models.values()] == [False, True]


def test_what_needs_a_restart_is_named(read):
    running = read(CLEAN)
    read('total_memory_mb = 9\napi_key = "k"\n' + MODEL).check_reloadable(
        running, "launch", "frontend"
    )
    with pytest.raises(StartupError, match="port, strict cannot change while the cluster runs"):
        read("port = 1\nstrict = true\n" + CLEAN).check_reloadable(running, "frontend")
