"""Chats in the browser's store, in Chromium."""

from playwright.sync_api import expect

from tests.page.stage import model, status
from tests.support.tiny_projectors import picture, saved

FILL_THE_STORE = """() => {
  for (let size = 1 << 22, name = 0; size; ) {
    try { localStorage.setItem(name++, "x".repeat(size)); } catch { size >>= 1; }
  }
}"""


def test_a_reload_keeps_chats_their_models_a_draft_and_a_partial_answer(stage, page):
    stage.open()
    stage.exchange("First", "*One*")
    stage.button("New chat").click()
    stage.picker.select_option("beta")
    stage.ask("Second").say("Half")
    expect(page.locator(".markdown")).to_have_text("Half")
    stage.box.fill("A draft")
    page.reload()
    expect(page.locator(".markdown")).to_have_text("Half")
    expect(page.locator(".ending")).to_contain_text("This answer is unfinished.")
    expect(stage.box).to_have_value("A draft")
    expect(stage.picker).to_have_value("beta")
    page.get_by_role("link", name="First").click()
    expect(page.locator(".markdown em")).to_have_text("One")
    expect(stage.picker).to_have_value("alpha")
    expect(stage.box).to_be_empty()


def test_an_answer_goes_on_while_another_chat_is_open(stage, page):
    stage.open()
    answer = stage.ask("First")
    stage.button("New chat").click()
    stage.exchange("Second", "Two")
    answer.say("One").end()
    page.go_back()
    expect(page.locator(".markdown")).to_have_text("One")
    expect(page.locator(".ending")).to_be_empty()


def test_two_tabs_share_chats_and_lose_nothing_when_both_write(stage, page):
    stage.open()
    other = stage.open(page=page.context.new_page())
    stage.exchange("First", "One")
    other.get_by_role("link", name="First").click()
    expect(other.locator(".markdown")).to_have_text("One")
    answer = stage.ask("Here")
    expect(other.locator(".user").last).to_contain_text("Here")
    stage.exchange("There", "Three", other)
    answer.say("Two").end()
    expect(stage.button("Send")).to_be_visible()
    for tab, texts in ((page, ["One", "Two"]), (other, ["One", "", "Three"])):
        tab.reload()
        expect(tab.locator("#chats a")).to_have_count(2)
        expect(tab.locator(".markdown")).to_have_text(texts)

    other.on("dialog", lambda dialog: dialog.accept())
    other.get_by_role("button", name="Delete Copy: First").click()
    expect(page.locator("#chats a")).to_have_text(["First"])
    expect(page.get_by_role("article")).to_have_count(0)


def test_a_full_store_is_reported_and_deleting_a_chat_makes_room(stage, page):
    stage.open()
    stage.exchange("Old", "word " * 999)
    page.evaluate(FILL_THE_STORE)
    stage.button("New chat").click()
    stage.exchange("New", "Kept")
    expect(page.locator("#store-notice")).to_contain_text("This chat is not saved")
    page.on("dialog", lambda dialog: dialog.accept())
    stage.button("Delete Old").click()
    expect(page.locator("#store-notice")).to_be_empty()
    page.reload()
    expect(page.locator(".markdown")).to_have_text("Kept")


def test_a_large_image_is_sent_but_not_kept(stage, page):
    stage.status = status(model("alpha", takes_images=True))
    stage.open()
    large = {"name": "a.png", "mimeType": "image/png", "buffer": saved(picture(1)) + bytes(1 << 20)}
    page.locator("#files").set_input_files(large)
    expect(page.locator("#attached img")).to_have_count(1)
    stage.exchange("Look", "Seen")
    page.reload()
    expect(page.locator(".user")).to_contain_text("An image was too large to keep")
    stage.ask("Again")
    first, second = (body["messages"][0]["content"] for body in stage.sent)
    assert first[0]["type"] == "image_url" and second == "Look"


def test_entries_that_cannot_be_read_are_left_alone(stage, page):
    entries = {"a": "{", "b": '{"version": 2}', "c": '{"version": 1, "settings": {}, "turns": [1]}'}
    entries = {f"tokenloom:/:chat:{name}": text for name, text in entries.items()}
    stage.open()
    page.evaluate("entries => Object.assign(localStorage, entries)", entries)
    page.reload()
    expect(stage.picker).to_have_value("alpha")
    stage.exchange("Hi", "One")
    expect(page.locator("#chats a")).to_have_text(["Hi"])
    assert entries.items() <= page.evaluate("({...localStorage})").items()
