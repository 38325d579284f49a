"""The web page, in headless Chromium."""

import re

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=document.title=1>"


def test_it_shows_the_cluster_and_chats_behind_a_key(cluster, f32_model, page):
    router = cluster.router()
    cluster.worker(f32_model, f"--name={MARKUP}", "--kv-tokens=2048")
    cluster.frontend("--api-key=secret")
    (worker,) = cluster.ready().workers
    fetched, faults = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(cluster.url)
    page.get_by_label("This server needs an API key").fill("secret")
    page.get_by_role("button", name="Use it").click()
    expect(page.get_by_role("status")).to_have_text("ready")
    row = page.locator("#workers tr")
    expect(row).to_contain_text(f"{worker.name}{MARKUP}")
    expect(row).to_contain_text("0 / 2,048")

    notes = page.locator(".assistant small")
    page.get_by_label("Message").fill("What is the capital of France? Answer in one word.")
    page.keyboard.press("Enter")
    expect(notes.first).to_contain_text(f"answered by {worker.name}")
    expect(page.locator(".assistant span")).not_to_be_empty()
    expect(page.locator("#first_token path.one")).to_have_attribute("d", re.compile("M"))
    expect(page.locator("b.one").nth(2)).to_have_text(re.compile(r"p50 [1-9]"))
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#send")).to_have_text("Send")

    page.get_by_label("Message").fill(f"{MARKUP} Write a long story about it.")
    page.keyboard.press("Enter")
    expect(notes).to_contain_text("answered by")
    page.evaluate("asking?.abort()")  # as the button does, unless the answer has just ended
    expect(notes).to_contain_text(re.compile("stopped|cached"))
    cluster.idle()
    expect(page.locator(".user")).to_contain_text(MARKUP)

    event = '{"choices": [{"delta": {"content": "At last."}}]}'
    waited = f": keep-alive\n\ndata: {event}\n\ndata: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=waited))
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Message").fill("Take your time.")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant span").last).to_have_text("At last.")

    router.kill()
    expect(page.get_by_role("status")).to_have_text("unreachable")
    assert page.title() == "tokenloom" and not page.locator("img").count() and not faults
    assert all(url.startswith(cluster.url) for url in fetched)
