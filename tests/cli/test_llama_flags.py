"""llama-server's flags on our command line."""

import json
import re
import shlex
from dataclasses import asdict, replace
from functools import cache

import pytest

from tokenloom.cli import build_app
from tokenloom.cli.llama_server.answers import Ours, Refused, Unneeded
from tokenloom.cli.llama_server.table import ROWS
from tokenloom.cli.llama_server.translation import Translation
from tokenloom.frontend.http.config import FrontendConfig
from tokenloom.launch.commands import as_flags
from tokenloom.worker.config import WorkerConfig

APP = build_app()
COMMANDS = ("serve", "worker", "frontend", "doctor", "ray")


@cache
def flags_of(command):
    return APP[command].assemble_argument_collection()


def translate(line, command="serve"):
    return Translation(shlex.split(line), flags_of(command))


def parse(line, command="serve"):
    translation = translate(line, command)
    assert translation.problems == []
    return APP.parse_args([command, *translation.arguments], exit_on_error=False)[1].arguments


def flags_in_source(llama_source):
    """Each flag of llama-server's, with the number of values that it takes."""
    found = {}
    source = (llama_source / "common/arg.cpp").read_text()
    for block in source.split("add_opt(common_arg(")[1:]:
        only = re.search(r"set_examples\(\{(.*?)\}", block, re.S)
        is_for_others = only and not re.search("_SERVER|_COMMON", only[1])
        if is_for_others or re.search(r"set_excludes\(\{[^}]*_SERVER", block):
            continue
        names = re.search(r"(\s*\{[^}]*\},)+", block)[0]
        handler = re.search(r"\[&?\]\(common_params &([^)]*)\)", block)[1]
        count = 0 if "bool" in handler else handler.count(",")
        found |= dict.fromkeys(re.findall(r'"(-[^"]+)"', names), count)
    return found


def test_every_flag_of_llama_servers_has_one_answer(llama_source):
    theirs = flags_in_source(llama_source)
    ours = [(name, row.value_count) for row in ROWS for name in row.spellings]
    assert len(theirs) > 400 and len(dict(ours)) == len(ours)
    assert {name for name, _ in theirs.items() - set(ours)} == {"-h", "--help", "--version"}


def test_the_answers_name_only_flags_that_exist():
    known = {name for command in COMMANDS for each in flags_of(command) for name in each.names}
    named = set()
    for answer in (each for row in ROWS for each in (row.answer, *row.special.values())):
        if isinstance(answer, Ours):
            named.add(answer.flag)
        elif isinstance(answer, Refused | Unneeded):
            named.update(re.findall(r"--[\w-]+", answer.reason))
    assert named - known <= {"", "--hf-file", "--help"}


@pytest.mark.parametrize("command", COMMANDS)
def test_no_flag_of_llama_servers_reaches_the_parser_unless_it_is_ours(command):
    known = {name for each in flags_of(command) for name in each.names}
    for row in ROWS:
        for name in row.spellings:
            translation = translate(name + " 7" * row.value_count, command)
            flags = {word.partition("=")[0] for word in translation.arguments if word[0] == "-"}
            assert flags <= known
            assert flags or translation.notes or translation.problems or translation.variables


@pytest.mark.parametrize("command", COMMANDS)
def test_our_own_flags_are_left_as_they_are(command):
    names = [name for each in flags_of(command) for name in each.names if name.startswith("--")]
    for line in (" ".join(f"{n}=x" for n in names), " ".join(f"{n} x" for n in names), "-- -c"):
        translation = translate(line, command)
        assert translation.arguments == line.split() and not translation.problems


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "-m x.gguf -c 8192 -np 4 -ngl 99 --jinja -fa on --temp 0.6 --top-k 20 --port 8080",
            "x.gguf --kv-tokens 8192 --max-seqs 4 --flash-attention on --temperature 0.6 "
            "--top-k 20 --port 8080",
        ),
        (
            "-hf a/b:Q8_0 --jinja --reasoning-format deepseek -ngl 99 -fa --min-p 0 -c 40960 "
            "-n 32768 --no-context-shift",
            "a/b:Q8_0 --flash-attention on --min-p 0 --kv-tokens 40960 --max-tokens 32768",
        ),
        ("--jinja -fa -hf a/b:Q4_0", "a/b:Q4_0 --flash-attention on"),
        ("-fa x.gguf -a b,c -a d", "x.gguf --flash-attention on --alias b,c --alias d"),
        ("-hff m.gguf -hf a/b:Q4_0", "a/b:m.gguf"),
        ("x -c 0 -np -1 -t -1 --gpu-layers all -n -1 -s -1 --mirostat 0", "x --max-model-len 0"),
        (
            "x --ctx_size=512 -c 512 -ngl 20 -ts 3/1",
            "x --kv-tokens 512 --gpu-layers 20 --tensor-split 3,1",
        ),
        ("x -c 1 -c 512 -fa 0", "x --kv-tokens 512 --flash-attention off"),
        ("x -ub 256 -b 2048 -tb 8 --threads 4", "x --batch-tokens 256 --threads 4"),
        ("x -b 1024 -ctk q8_0 -ctv q8_0", "x --batch-tokens 1024 --kv-type q8_0"),
        ("x --repeat-penalty 1.1", "x --repetition-penalty 1.1 --repeat-last-n 64"),
        (
            "x --repeat-last-n 8 --repeat-penalty 1.1",
            "x --repetition-penalty 1.1 --repeat-last-n 8",
        ),
        ("x -md y --spec-type draft-eagle3 --draft-max 16", "x --draft y --speculate eagle3"),
        ("x --spec-type ngram-mod,ngram-map-k4v", "x --speculate ngram"),
        ("x -dev none --no-cache-prompt -cmoe", "x --gpu-layers 0 --no-prefix-cache --cpu-moe"),
        (
            "x -ot a=CPU --override-tensor b=CPU",
            "x --override-tensor a=CPU --override-tensor b=CPU",
        ),
        ("x --reasoning-budget 0 --yarn-ext-factor -1", "x --reasoning off"),
        ("x --embedding --reranking", "x --pooling rank"),
        ("x -mm p.gguf --lora-scaled a.gguf:0.5", "x --mmproj p.gguf --lora a.gguf:0.5"),
        ("x --no-mmproj", "x --mmproj none"),
        ("x --cors-origins a,b -lv 5", "x --allow-origin a --allow-origin b --log-level debug"),
    ],
)
def test_a_command_line_means_what_ours_does(theirs, ours):
    assert parse(theirs) == APP.parse_args(["serve", *ours.split()])[1].arguments


@pytest.mark.parametrize(
    ("command", "line", "said"),
    [
        ("serve", "--lora-init-without-apply", "--lora NAME=FILE"),
        ("serve", "--pooling none", "one vector"),
        ("serve", "--mirostat 2", "no Mirostat"),
        ("serve", "--prefill-assistant", "--like-llama-server"),
        ("serve", "-ctk q5_1", "one of f16, f32, q8_0, q4_0"),
        ("serve", "-ctk q8_0 -ctv f16", "-ctk and -ctv both set --kv-type"),
        ("serve", "-c 512 --kv-tokens 1024", "-c sets --kv-tokens"),
        ("serve", "-c --jinja", "-c needs a value"),
        ("serve", "--jinja=false", "does not take the value"),
        ("serve", "--chat-template '{{ messages }}'", "in a file"),
        ("serve", "-m a/b -hff m.gguf", "needs -hf"),
        ("worker", "--port 8080", "`tokenloom frontend`"),
        ("frontend", "--temp 0", "`tokenloom worker`"),
        ("ray", "--offline", "HF_HUB_OFFLINE"),
    ],
)
def test_a_refusal_names_the_way_out(command, line, said):
    (problem,) = translate(line, command).problems
    assert said in problem


def test_an_error_about_our_flag_names_the_one_that_was_written():
    explain = translate("-np 999 -c 512").explain
    assert explain("--max-seqs is wrong") == "--max-seqs is wrong (-np sets --max-seqs)"


def test_a_file_of_keys_is_read_or_refused_but_never_leaves_the_server_open(tmp_path):
    line = f"--api-key-file {tmp_path / 'keys'}"
    assert "cannot read" in translate(line).problems[0]
    for text in ("# only a comment\n", "a,b\n", "k" * 100_000):
        (tmp_path / "keys").write_text(text)
        assert "one key on each line" in translate(line).problems[0]
    (tmp_path / "keys").write_text("# ours\r\none\r\n\r\ntwo")
    assert parse(f"{line} --api-key three")["frontend"].api_keys == ["one", "two", "three"]


def test_a_child_or_a_ray_actor_gets_the_same_settings():
    line = (
        "-a 'a b,*' -rea off --reasoning-effort low -c 0 --dry-sequence-breaker ' ' "
        "--top-nsigma -1 --dry-sequence-breaker=-c --repeat-last-n -1 "
        f"--chat-template-kwargs '{json.dumps({'a': 1})}'"
    )
    config = parse(f"x {line}", "ray")["settings"]
    assert len(asdict(config).items() - asdict(WorkerConfig()).items()) == 8
    assert parse(shlex.join([*as_flags(config), "--", "x"]), "worker")["config"] == config
    plain = FrontendConfig()
    switched = replace(plain, **{k: not v for k, v in asdict(plain).items() if isinstance(v, bool)})
    for each in (plain, switched):
        assert parse(shlex.join(as_flags(each)), "frontend")["settings"] == each
