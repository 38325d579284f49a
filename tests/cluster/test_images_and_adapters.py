"""Images and LoRA adapters through real processes, over the client, each API and `batch`."""

import base64
import json
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.adapters import write_adapter
from tests.support.processes import Cluster, run_cli
from tests.support.tiny_models import write_gguf
from tests.support.tiny_projectors import data_url, picture, saved, write_projector
from tokenloom import InvalidRequest
from tokenloom.protocol import limits

FILE, QUESTION = saved(picture(1)), "What is this?"
GREEDY = {"temperature": 0, "max_new_tokens": 12}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        body = {"/a.png": FILE, "/huge": bytes(limits.MAX_IMAGE_BYTES + 1)}.get(self.path, b"")
        self.send_response(200 if body else 302 if self.path.startswith("/to/") else 404)
        self.send_header("Location", self.path.removeprefix("/to/"))
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def sites():
    """Two web servers on this machine, of which only the first is listed."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Site) for _ in range(2)]
    for server in servers:
        server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def served(tmp_path_factory, sites):
    """One worker has the projector beside its model and an adapter. The other has neither."""
    folder = tmp_path_factory.mktemp("seeing")
    model = write_gguf(folder / "tiny-F16.gguf", "qwen2vl")
    write_projector(folder / "mmproj-tiny-F16.gguf", "qwen2vl_merger")
    write_adapter(adapter := tmp_path_factory.mktemp("lora") / "poet.gguf", model, 0, 4, 0.1)
    with Cluster() as cluster:
        cluster.router()
        flags = ("--name=tiny", "--kv-tokens=4096")
        cluster.start_able = partial(cluster.worker, model, *flags, f"--lora=poet={adapter}")
        cluster.able, cluster.plain = (
            cluster.start_able(),
            cluster.worker(model, *flags, "--mmproj=none"),
        )
        cluster.frontend(f"--image-host={sites[0].host}")
        cluster.ready(2)
        yield cluster


def chat(image, text=QUESTION):
    if isinstance(image, str):
        part = {"type": "image_url", "image_url": {"url": image}}
    else:
        part = {"type": "image", "image": image}
    return [{"role": "user", "content": [part, {"type": "text", "text": text}]}]


def answer(cluster, image, **options):
    return cluster.client.generate(chat(image), **GREEDY | options)


def over_http(cluster, url, **options):
    body = {"model": "tiny", "messages": chat(url), "temperature": 0, "max_tokens": 12} | options
    with cluster.http() as http:
        reply = http.post("/v1/chat/completions", json=body).json()
    return (
        reply["error"]["message"] if "error" in reply else reply["choices"][0]["message"]["content"]
    )


def test_every_api_gives_the_clients_answer(served, tmp_path):
    expected, url = answer(served, FILE), data_url(FILE)
    assert expected.token_ids != answer(served, saved(picture(2))).token_ids
    assert over_http(served, url) == expected.text

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    asked = {"model": "tiny", "messages": [{"role": "user", "content": content}]}
    messages = anthropic.Anthropic(base_url=served.url, api_key="none").messages
    reply = messages.create(**asked, max_tokens=12, extra_body={"temperature": 0})
    assert reply.content[0].text == expected.text
    assert messages.count_tokens(**asked).input_tokens == expected.prompt_tokens

    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    responses, given = served.openai().responses, [{"role": "user", "content": content}]
    options = {"model": "tiny", "temperature": 0, "max_output_tokens": 12}
    first = responses.create(input=given, **options)
    assert first.output_text == expected.text
    second = responses.create(input="And?", previous_response_id=first.id, **options)
    assert second.usage.input_tokens_details.cached_tokens >= expected.prompt_tokens - 1

    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": chat(url)}))
    flags = ("--router", served.listen, "--temperature=0", "--max-new-tokens=12")
    assert run_cli("batch", tmp_path / "in.jsonl", *flags).returncode == 0
    body = json.loads((tmp_path / "in.results.jsonl").read_text())["response"]["body"]
    assert body["choices"][0]["message"]["content"] == expected.text


def test_a_photo_on_its_side_and_a_webp_are_the_same_picture(served):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = saved(picture(1).transpose(Image.Transpose.ROTATE_90), exif=exif)
    for file in (sideways, saved(picture(1), "WEBP", lossless=True)):
        assert answer(served, file).token_ids == answer(served, FILE).token_ids


def test_a_url_is_fetched_only_from_a_listed_host(served, sites):
    listed, other = (f"http://{site.host}" for site in sites)
    for url in (f"{listed}/a.png", f"{listed}/to/{listed}/a.png"):
        assert over_http(served, url) == answer(served, FILE).text
    for url in (f"{other}/a.png", f"{listed}/to/{other}/a.png", f"{listed}@{sites[1].host}/a.png"):
        assert "--image-host" in over_http(served, url)
    assert not sites[1].paths
    assert "HTTP 404" in over_http(served, f"{listed}/absent")
    assert "over the limit" in over_http(served, f"{listed}/huge")
    with pytest.raises(InvalidRequest, match="--image-host"):
        answer(served, f"{listed}/a.png")


def test_a_bad_image_is_told_its_cause_and_harms_no_worker(served):
    for image, problem in [
        (b"%PDF-1.7", "is none of JPEG, PNG"),
        (FILE[:60], "image 0 is damaged"),
        (saved(Image.new("1", (9000, 9000))), "9000 by 9000 pixels"),
        (saved(Image.new("1", (1, 300))), "crop it"),
        (saved(Image.new("1", (3000, 3000))), "context"),
        (bytes(limits.MAX_IMAGE_BYTES + 1), "send a smaller one"),
        ("data:image/png;base64,é", "base64"),
    ]:
        with pytest.raises(InvalidRequest, match=problem):
            answer(served, image)
    assert answer(served, saved(Image.new("1", (1, 1)))).token_ids
    assert served.named(served.able) and served.named(served.plain)


def test_a_model_without_a_projector_says_so(tiny_cluster):
    with pytest.raises(InvalidRequest, match="--mmproj"):
        answer(tiny_cluster, FILE)


def test_an_adapter_is_chosen_as_a_model_or_by_a_field(served):
    plain, adapted = (answer(served, FILE, model=name) for name in ("tiny", "poet"))
    assert adapted.token_ids != plain.token_ids and not adapted.cached_tokens
    assert answer(served, FILE, lora={"poet": 1}).token_ids == adapted.token_ids
    url = data_url(FILE)
    assert over_http(served, url, model="poet") == adapted.text
    assert over_http(served, url, lora=[{"id": 0, "scale": 1}]) == adapted.text
    assert over_http(served, url, lora=[{"id": 0, "scale": 0}]) == plain.text
    assert "it has 'poet'" in over_http(served, url, lora=[{"id": 1, "scale": 1}])
    with served.http() as http:
        listed = {each["id"]: each for each in http.get("/v1/models").json()["data"]}
        assert listed["poet"]["parent"] == "tiny" and listed["tiny"]["takes_images"]
        assert [each["id"] for each in http.get("/lora-adapters").json()] == [0]
        metrics = http.get("/metrics").text
    assert "tiny has the adapters poet" in run_cli("status", "--router", served.listen).stdout
    assert 'tokenloom_adapter_requests_total{adapter="poet",model="tiny"} 4.0' in metrics
    assert re.search(r"^tokenloom_encoded_images_total.* [1-9]", metrics, re.MULTILINE)


def test_the_page_sends_an_image_to_an_adapter(served, page):
    page.goto(served.url)
    page.get_by_label("Model", exact=True).select_option("poet")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": FILE})
    expect(page.locator("#attached img")).to_have_count(1)
    page.get_by_label("Message").fill(QUESTION)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    assert sent.value.post_data_json["messages"] == chat(data_url(FILE))
    expect(page.locator(".assistant small")).to_contain_text(served.named(served.able).name)
    page.reload()
    expect(page.get_by_label("Model", exact=True)).to_have_value("poet")
    assert page.locator(".user img").evaluate("image => image.naturalWidth") == 40


def test_an_answer_with_an_image_and_an_adapter_outlives_its_worker(served):
    options = {"model": "poet", "max_new_tokens": 80, "ignore_eos": True, "stream_interval": 1}
    options |= {"temperature": 0}
    expected = answer(served, FILE, **options).token_ids
    workers = [served.start_able("--plugin=tests.support.plugins:Steady") for _ in range(2)]
    served.able.kill()
    served.wait_for(lambda status: all(served.named(each, status) for each in workers))
    served.ready(3)
    names, tokens = [], []
    for chunk in served.client.stream(chat(FILE), **options):
        if not names:
            next(w for w in workers if served.named(w).name == chunk.origin.worker).kill()
        names += [chunk.origin.worker] if chunk.origin else []
        tokens += chunk.token_ids
    assert tokens == expected and len(set(names)) == 2
    assert served.named(served.plain).name not in names
