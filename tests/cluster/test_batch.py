import json
import signal

import pytest

from tests.support.processes import run_cli, wait_until
from tokenloom.batch.jobs import read_jobs
from tokenloom.protocol.errors import StartupError

FLAGS = ("--temperature=0", "--max-new-tokens=4")
PROMPTS = ["Café ☕", "one\u2028line", '"Quoted," she said', "Café ☕", "42"]


def request(number, **body):
    body = {"prompt": f"number {number}", **body}
    return {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions", "body": body}


def as_lines(*items):
    return "".join(f"{json.dumps(item, ensure_ascii=False)}\n" for item in items)


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def batch(tiny_cluster, tmp_path):
    def batch(text, *flags):
        (tmp_path / "in.jsonl").write_text(text)
        result = run_cli("batch", tmp_path / "in.jsonl", "--router", tiny_cluster.listen, *flags)
        return result, records(tmp_path / "in.results.jsonl")

    return batch


def test_bad_lines_are_named_the_rest_run_and_mending_one_repeats_nothing(batch, tiny_cluster):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 2}
    good = as_lines(
        request(1, max_tokens=None),
        {"custom_id": "c", "url": "/v1/chat/completions", "body": chat},
        "a",
    )
    bad = as_lines(request(1), request(2, top_p=7), {"url": "/v1/moderations", "body": {}}, 5)
    result, first = batch(f'{good}\n{{"broken\n{bad}', *FLAGS)
    assert result.returncode == 1 and "3 of 8 lines answered" in result.stdout
    for line, cause in {5: "JSON", 6: "line 1 has this", 7: "top_p", 8: "only", 9: "one"}.items():
        assert any(f"line {line}: " in s and cause in s for s in result.stderr.splitlines())
    assert [(r["line"], r["response"]["status_code"]) for r in first] == [
        *((line, 200) for line in (1, 2, 3)),
        *((line, 400) for line in range(5, 10)),
    ]
    expected = tiny_cluster.client.generate("number 1", temperature=0, max_new_tokens=4)
    assert first[0]["response"]["body"]["choices"][0]["text"] == expected.text
    assert first[1]["response"]["body"]["usage"]["completion_tokens"] == 2

    result, second = batch(as_lines(request(2)) + good, *FLAGS)
    assert result.returncode == 0 and [r["custom_id"] for r in second] == ["r2", "r1", "c", None]
    assert [r["response"] for r in second[1:]] == [r["response"] for r in first[:3]]
    result, third = batch(as_lines(request(2)) + good, "--temperature=1")
    assert "other flags" in result.stderr and third == second


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_without_repeating_or_losing_a_line(
    batch, cluster, tiny_cluster, tmp_path, number
):
    text = as_lines(*(request(n, max_tokens=40, ignore_eos=True) for n in range(200)))
    (tmp_path / "in.jsonl").write_text(text)
    output = tmp_path / "in.results.jsonl"
    flags = ("--router", tiny_cluster.listen, "--concurrency=1")
    running = cluster.start("batch", tmp_path / "in.jsonl", *flags)
    wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") >= 3)
    running.send_signal(signal.SIGSTOP)
    assert "another run" in run_cli("batch", tmp_path / "in.jsonl", *flags).stderr
    running.send_signal(number)
    running.send_signal(signal.SIGCONT)
    assert running.wait(30) != 0 and "Traceback" not in cluster.log
    before = records(output)
    with output.open("a") as file:
        file.write(json.dumps(before[0], separators=",:")[:50])  # as if killed while writing
    generated = tiny_cluster.idle().workers[0].generated_tokens
    result, after = batch(text)
    assert result.returncode == 0 and [r["custom_id"] for r in after] == [
        f"r{n}" for n in range(200)
    ]
    assert all(record in after for record in before) and len(before) < 200
    generated = tiny_cluster.idle().workers[0].generated_tokens - generated
    assert generated == 40 * (200 - len(before))


def test_lines_that_share_a_prefix_run_together(cluster, tiny_model, tmp_path):
    cluster.serve(
        tiny_model, "--kv-tokens=256", "--max-seqs=1", "--kv-host-mb=0", "--max-requests=2"
    )
    cluster.ready()
    path = tmp_path / "prompts.txt"
    path.write_text("".join(f"{letter * 150}{n}\n" for n in range(4) for letter in "xyz"))
    assert (
        run_cli("batch", path, "--router", cluster.listen, "--concurrency=1", *FLAGS).returncode
        == 0
    )
    usages = [r["response"]["body"]["usage"] for r in records(tmp_path / "prompts.results.jsonl")]
    assert [u["prompt_tokens_details"]["cached_tokens"] for u in usages] == [0] * 3 + [150] * 9
    # More at once than the router takes: they wait their turn.
    again = ("--concurrency=3", "--output", tmp_path / "again.jsonl")
    assert "12 of 12" in run_cli("batch", path, "--router", cluster.listen, *again).stdout
    assert cluster.client.status().refusals


def test_a_file_that_is_not_ours_is_never_written_to(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text(text := json.dumps(request(1)))
    assert "not a result" in run_cli("batch", path, "--output", path).stderr
    assert path.read_text() == text


def test_results_of_version_1_stay_readable(tmp_path):
    (tmp_path / "in.txt").write_text("Hello\n")
    stored = (
        '{"id":"batch_req_2e2129639aac82e1d7d5e79e_1","custom_id":null,"response":{"status_code":200,'
        '"request_id":"0","body":{"choices":[{"text":" there"}]}},'
        '"error":null,"line":1,"version":1}\n'
    )
    (tmp_path / "in.results.jsonl").write_text(stored)
    result = run_cli("batch", tmp_path / "in.txt", "--router", f"ipc://{tmp_path}/none")
    assert "1 of them earlier" in result.stdout
    assert (tmp_path / "in.results.jsonl").read_text() == stored


def bodies(tmp_path, data):
    (tmp_path / "in").write_bytes(data)
    return [job.fault or job.body for job in read_jobs(tmp_path / "in", "auto", False, {}).jobs]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\n \r\n"])
@pytest.mark.parametrize("spell", [str, json.dumps, lambda text: json.dumps({"prompt": text})])
def test_files_as_people_save_them(tmp_path, encoding, ending, spell):
    data = ending.join(map(spell, PROMPTS)).encode(encoding)
    assert bodies(tmp_path, data) == [{"prompt": prompt} for prompt in PROMPTS]


def test_what_cannot_be_read_is_never_run_as_a_prompt(tmp_path):
    fault, fine = bodies(tmp_path, "Café\nTea".encode("cp1252"))
    assert "UTF-8" in str(fault) and fine == {"prompt": "Tea"}
    fault, fine = bodies(tmp_path, f"// mine\n{json.dumps([request(1)], indent=2)}".encode())
    assert "not valid JSON" in str(fault) and fine == {"prompt": "number 1"}
    with pytest.raises(StartupError, match="empty"):
        bodies(tmp_path, b"\xef\xbb\xbf\r\n")
