"""The page in Chromium, as real processes serve it."""

import re
import signal

from playwright.sync_api import expect

from tests.support.scripted_model import ANSWER, THOUGHT, write_scripted

MARKUP = "<img src=x onerror=document.title=1>"


def test_it_chats_behind_a_key_and_notices_a_frozen_server(cluster, tmp_path, page):
    cluster.router()
    cluster.worker(write_scripted(tmp_path / "a.gguf"), f"--name={MARKUP}", "--kv-tokens=2048")
    frontend = cluster.frontend("--api-key=secret")
    (worker,) = cluster.ready().workers
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(cluster.url)
    state, key = page.get_by_role("status"), page.get_by_label("This server needs an API key")
    expect(key).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("The server refused this key.")).to_be_visible()
    page.keyboard.type("secret\n")
    expect(state).to_have_text("ready")

    expect(page.get_by_label("Message")).to_be_focused()
    with page.expect_response("**/chat/completions") as reply:
        page.keyboard.type(f"{MARKUP} Is it 25 °C?\n")
    expect(page.locator(".markdown p")).to_have_text(ANSWER)
    details = page.locator(".assistant small")
    expect(details).to_contain_text(re.compile(f"on {worker.name} · 3 tokens · .* cached"))
    expect(details).to_contain_text(f"request {reply.value.headers['x-request-id']}")
    page.get_by_role("button", name="New chat").click()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Max tokens").fill("4")
    page.keyboard.press("Enter")
    page.get_by_label("Message").fill("Think.")
    page.keyboard.press("Enter")
    expect(page.locator(".ending")).to_contain_text("cut off at its limit of tokens")
    expect(page.locator(".reasoning div")).to_have_text(THOUGHT)

    page.get_by_role("link", name="Cluster").click()
    expect(page.locator("#workers tbody tr")).to_contain_text(f"{worker.name}well{MARKUP}")
    frontend.send_signal(signal.SIGSTOP)
    try:
        expect(state).to_have_text("not answering")
        expect(page.locator("#stale-notice")).to_contain_text("These figures are stale")
    finally:
        frontend.send_signal(signal.SIGCONT)
    expect(state).to_have_text("ready")
    expect(page.locator("#stale-notice")).to_be_empty()

    page.get_by_role("button", name="Forget key").click()
    expect(key).to_be_visible()
    expect(page.locator("#cluster-view")).to_be_hidden()
    assert page.title() == "tokenloom" and not page.locator("img").count()
    assert all(url.startswith(cluster.url) for url in fetched)
    with cluster.http() as web:
        assert web.post("/page/markdown", json={"text": "a"}).status_code == 401


def test_it_works_under_a_prefix(stage, page):
    site, paths = stage.url, []

    def as_a_proxy(route):
        paths.append(route.request.url.removeprefix(site))
        route.fallback(url=site + paths[-1].removeprefix("/llm"))

    page.route("**/*", as_a_proxy)
    stage.open("llm/")
    stage.exchange("Hi", "*One*")
    expect(page.locator(".markdown em")).to_have_text("One")
    assert "/llm/status" in paths and all(path.startswith("/llm/") for path in paths)


def test_only_the_pages_files_are_served_and_under_a_strict_policy(tiny_cluster):
    with tiny_cluster.http() as web:
        policy = web.get("/").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert web.get("/page/static/main.js").headers["content-type"].startswith("text/javascript")
        for name in ("missing.js", "..%2Froutes.py", "%2E%2E"):
            assert web.get(f"/page/static/{name}").status_code == 404
        assert web.post("/page/markdown", json={"text": 1}).status_code == 400
