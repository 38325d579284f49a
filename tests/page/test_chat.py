"""Writing, reading and retrying in the chat, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.page.stage import REQUEST_ID, model, status
from tokenloom.frontend.page.markdown import MAX_LINE_CHARACTERS
from tokenloom.protocol.status import AdapterStatus

CODE = 'def f():\n\treturn "<b>"'
LINES = "".join(f"Paragraph {number}.\n\n" for number in range(60))


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_only_a_plain_enter_sends_and_it_never_stops_an_answer(stage, page):
    stage.open()
    page.keyboard.insert_text(f"  {CODE}")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("Why?")
    stage.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    stage.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    expect(stage.box).to_have_value(f"  {CODE}\nWhy?")
    answer = stage.answer(lambda: page.keyboard.press("Enter")).say("One")
    assert contents(stage.sent[0]) == [f"  {CODE}\nWhy?"]

    page.keyboard.type("And then?\n")
    expect(page.get_by_text("Wait for this answer to end")).to_be_visible()
    answer.say(" two")
    expect(page.locator(".markdown")).to_have_text("One two")
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text("You stopped this answer.")
    stage.answer(lambda: page.keyboard.press("Enter"))
    assert contents(stage.sent[1])[1:] == ["One two", "And then?"]


def test_markdown_is_formatted_and_reasoning_is_folded(stage, page, clipboard):
    stage.open()
    answer = stage.ask("Hi").say("Let me see.", "reasoning_content")
    expect(page.locator("summary")).to_have_text("Reasoning…")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    first = f"# Title\n\n| a |\n|--:|\n| **b** |\n\n3. c\n\n```python\n{CODE[:8]}"
    answer.say(first)
    page.get_by_role("button", name="Copy code").focus()
    answer.say(f"{CODE[8:]}\n```\nThe *end*").end()
    expect(page.locator(".markdown em")).to_have_text("end")
    expect(page.get_by_role("heading", name="Title")).to_be_visible()
    expect(page.locator(".markdown td:has(strong)")).to_have_css("text-align", "right")
    expect(page.locator(".markdown ol")).to_have_attribute("start", "3")
    page.keyboard.press("Enter")  # the button has kept its focus while its block grew
    expect(page.get_by_role("button", name="Copy code")).to_have_text("Copied")
    assert clipboard() == CODE

    page.evaluate("navigator.clipboard.writeText = undefined")  # as on a site without TLS
    stage.button("Copy answer").click()
    expect(stage.button("Copy answer")).to_have_text("Copied")
    assert clipboard().startswith(first)
    page.locator("summary").press("Enter")
    expect(page.get_by_text("Let me see.")).to_be_visible()


def test_no_text_runs_or_loads_anything(stage, page):
    fetched, address = [], f"{stage.url}/loaded"
    page.on("request", lambda request: fetched.append(request.url))
    markup = f"<img src={address} onerror=document.title=1><script>document.title=1</script>"
    text = f"{markup}\n\n![cat]({address}) [a](javascript:document.title=1) [b](/loaded) *end*"
    stage.open()
    stage.ask(markup).say(markup, "reasoning_content").say(text).end()
    expect(page.locator(".markdown em")).to_have_text("end")
    for place in (".user", ".reasoning", ".markdown"):
        expect(page.locator(place)).to_contain_text(markup)
    expect(page.locator(".markdown a")).to_have_text(["Image: cat"])
    expect(page.locator(".markdown a")).to_have_attribute("rel", "noopener noreferrer")
    assert not page.locator("main :is(img, script)").count()
    assert page.title() == "tokenloom" and address not in fetched


def test_an_answer_that_the_server_will_not_read_is_plain_text(stage, page):
    stage.open()
    answer, rest = stage.ask("Hi").say("**a**"), "b" * MAX_LINE_CHARACTERS
    expect(page.locator(".markdown strong")).to_have_text("a")
    answer.say(rest).end()
    expect(page.locator(".markdown")).to_have_text(f"**a**{rest}")


@pytest.mark.parametrize("size", [(360, 640), (740, 340), (1280, 600)], ids=str)
def test_a_long_answer_is_followed_until_the_reader_scrolls_up(stage, page, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    stage.open()
    answer = stage.ask("x" * 300).say(f"```\n{'wide ' * 99}\n```\n{LINES}*First*")
    expect(page.locator("em", has_text="First")).to_be_in_viewport()
    stage.box.fill("A long draft\n" * 40)
    for part in (stage.button("Stop"), stage.box, stage.picker, page.get_by_role("status")):
        expect(part).to_be_in_viewport(ratio=1)
    transcript = page.get_by_role("region", name="Conversation")
    assert transcript.evaluate("node => node.scrollWidth === node.clientWidth")

    transcript.hover()
    page.mouse.wheel(0, -10_000)
    expect(page.locator(".user")).to_be_in_viewport()
    answer.say(f"\n\n{LINES}*Second*")
    expect(page.locator("em", has_text="Second")).to_be_attached()
    expect(page.locator(".user")).to_be_in_viewport()
    stage.button("Jump to the latest").click()
    answer.say(f"\n\n{LINES}").event(error={"message": "the worker died"})
    expect(page.get_by_role("article").get_by_text("The worker died.")).to_be_in_viewport()
    expect(stage.button("Retry")).to_be_in_viewport()


def test_a_refused_message_is_kept_in_view_to_be_retried_or_edited(stage, page):
    def refuse(route):
        headers = {"retry-after": "7", "x-request-id": "refused-1"}
        route.fulfill(status=429, headers=headers, json={"error": {"message": "over the limit"}})

    stage.open()
    stage.exchange("First", LINES)
    page.route("**/chat/completions", refuse, times=1)
    page.keyboard.type("Second\n")
    ending = page.locator(".ending").last
    expect(ending).to_have_text("Over the limit. You can retry after 7 seconds.")
    expect(ending).to_be_in_viewport()
    expect(page.locator(".assistant small").last).to_contain_text("request refused-1")

    stage.answer(stage.button("Retry").click).hang_up()
    expect(ending).to_have_text("The connection closed before the answer ended.")
    assert contents(stage.sent[-1]) == ["First", LINES, "Second"]
    stage.button("Edit").click()
    expect(stage.box).to_have_value("Second")
    expect(page.get_by_role("article")).to_have_count(1)


def test_a_retry_keeps_the_earlier_answer_and_a_cut_one_says_so(stage, page):
    stage.open()
    stage.exchange("Hi", "One")
    stage.answer(stage.button("Retry").click).say("Two").end("length")
    expect(page.locator(".ending")).to_contain_text("context is full")
    expect(page.locator(".assistant small")).to_contain_text(f"request {REQUEST_ID}")
    stage.button("Answer 2 of 2").click()
    expect(page.locator(".markdown")).to_have_text("One")
    expect(page.locator(".ending")).to_be_empty()
    stage.ask("Go on")
    assert [contents(body) for body in stage.sent] == [["Hi"], ["Hi"], ["Hi", "One", "Go on"]]


def test_an_answer_from_a_silent_server_fails(stage, page):
    page.clock.install()
    stage.open()
    stage.ask("Hi").say("One")
    expect(page.locator(".markdown")).to_have_text("One")
    page.clock.fast_forward(61_000)
    expect(page.locator(".ending")).to_have_text("The server was silent for 60 s.")


def test_settings_are_set_by_keyboard_and_leave_a_models_defaults_alone(stage, page):
    stage.status = status(model("alpha", sampling_defaults={"top_p": 0.5}))
    stage.open()
    for _ in range(3):  # past the conversation and New chat
        page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Top-p")).to_have_attribute("placeholder", "0.5")
    page.keyboard.type("Be brief.")
    page.keyboard.press("Tab")
    page.keyboard.type("0\n")
    expect(page.locator("#show-settings")).to_be_focused()
    page.reload()
    expect(stage.picker).to_have_value("alpha")
    stage.ask("Hi")
    (body,) = stage.sent
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert body["temperature"] == 0 and "top_p" not in body


def test_the_picked_model_stays_picked_whatever_becomes_of_it(stage, page):
    adapters = [AdapterStatus("poet", 0, 1, 0)]
    alpha, embedder = model("alpha", adapters=adapters), model("bert", task="embed")
    stage.status = status(model("beta", "cold"), alpha, embedder)
    stage.open()
    expect(stage.picker.locator("option")).to_have_text(["beta (cold)", "alpha", "poet"])
    expect(stage.picker).to_have_value("alpha")
    stage.picker.select_option("beta")
    notice = page.locator("#model-notice")
    expect(notice).to_contain_text("will wait while it loads")
    answer = stage.ask("Hi")
    expect(page.get_by_text("Waiting while beta loads")).to_be_visible()
    answer.say("One").end()

    for others, words in [
        ([model("beta", "failed", problem="no memory")], "failed to load: no memory"),
        ([model("beta", "")], "beta has no worker"),  # as an older router has it
        ([], "beta is no longer offered"),
    ]:
        stage.status = status(alpha, *others)
        stage.poll()
        expect(notice).to_contain_text(words)
        expect(stage.picker).to_have_value("beta")
    stage.box.fill("Again")
    stage.box.press("Enter")
    expect(page.get_by_text("Nothing was sent.")).to_be_visible()
    stage.picker.select_option("alpha")
    answer = stage.answer(lambda: page.dblclick("#send"))
    answer.say("Two").end()
    expect(page.locator(".markdown").last).to_have_text("Two")
    assert [body["model"] for body in stage.sent] == ["beta", "alpha"]
    assert contents(stage.sent[-1]) == ["Hi", "One", "Again"]


def test_on_a_phone_enter_starts_a_line_and_the_chats_unfold(browser, stage):
    size = {"width": 360, "height": 640}
    with browser.new_context(viewport=size, is_mobile=True, has_touch=True) as context:
        phone = stage.open(page=context.new_page())
        phone.get_by_label("Message").tap()
        phone.keyboard.type("One\nTwo")
        phone.get_by_role("button", name="Send").tap()
        phone.get_by_role("button", name="New chat").tap()
        expect(phone.get_by_role("article")).to_have_count(0)
        phone.get_by_role("button", name="Chats").tap()
        phone.get_by_role("link", name="One").tap()
        expect(phone.locator(".user div")).to_be_visible()
        assert phone.locator(".user div").text_content() == "One\nTwo"
