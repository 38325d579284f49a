"""Stands in for the status and the answers, for states that a real cluster is seldom in.

The page's files and its Markdown still come from a real frontend.
"""

import json
import queue
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
from playwright.sync_api import expect

from tokenloom.protocol.status import ClusterStatus, Latencies, ModelStatus, WorkerStatus

REQUEST_ID = "5eed5eed"


def model(name, state="ready", **fields):
    is_ready = state == "ready"
    status = ModelStatus(name, is_ready, int(is_ready), 2048, 0, 0, Latencies(), state=state)
    return msgspec.structs.replace(status, **fields)


def worker(name, **fields):
    sizes = {"max_model_len": 2048, "max_seqs": 4, "kv_tokens": 2048, "cached_tokens": {}}
    required = [each.name for each in msgspec.structs.fields(WorkerStatus) if each.required]
    named = {"name": name, "model": "alpha", "device": "CPU", "is_stalled": False}
    return WorkerStatus(**dict.fromkeys(required, 0) | sizes | named | fields)


def status(*models, workers=(), **fields):
    is_ready = any(each.ready for each in models)
    return ClusterStatus(is_ready, list(workers), 1, 0, 0, 0, 0, 0, list(models), **fields)


class _Answering(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("x-request-id", REQUEST_ID)
        self.end_headers()
        with suppress(OSError):
            for frame in iter(self.server.answers.get().get, None):
                self.wfile.write(frame.encode())

    def log_message(self, *_):
        pass


class Answer:
    """A stream that goes on only as the test says."""

    def __init__(self):
        self.frames = queue.Queue()
        self.frames.put(": keep-alive\n\n")

    def event(self, **fields):
        self.frames.put(f"data: {json.dumps(fields)}\n\n")
        return self

    def say(self, text, part="content"):
        return self.event(choices=[{"delta": {part: text}}])

    def end(self, reason="stop", tokens=5):
        self.event(choices=[{"delta": {}, "finish_reason": reason}])
        self.event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": tokens})
        self.frames.put("data: [DONE]\n\n")
        self.hang_up()

    def hang_up(self):
        self.frames.put(None)


class Stage:
    """The page, with a `status` that the test sets. None stands for a server that is gone."""

    def __init__(self, page, url):
        self.page, self.url = page, url
        self.status = status(model("alpha"), model("beta"))
        self.sent = []  # the bodies of the page's requests for answers
        self.box = page.get_by_role("textbox", name="Message")
        self.picker = page.get_by_role("combobox", name="Model")
        self._answers = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Answering)
        self._server.answers = queue.Queue()
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        page.context.route("**/status", self._give_status)
        page.context.route("**/v1/chat/completions", self._pass_on)

    def close(self):
        for answer in self._answers:
            answer.hang_up()
        self._server.shutdown()
        self._server.server_close()

    def open(self, view="", page=None):
        page = page or self.page
        page.goto(f"{self.url}/{view}")
        expect(page.get_by_role("status")).not_to_have_text("connecting")
        return page

    def poll(self):
        """Has the page ask for the status at once, as it does when its tab is shown again."""
        with self.page.expect_event("requestfinished" if self.status else "requestfailed"):
            self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def answer(self, act):
        """Does what makes the page ask, and returns the stream that answers it."""
        count, answer = len(self.sent), Answer()
        self._answers.append(answer)
        self._server.answers.put(answer.frames)
        with self.page.context.expect_event("response", lambda each: "completions" in each.url):
            act()
        assert len(self.sent) == count + 1
        return answer

    def ask(self, text, page=None):
        box = (page or self.page).get_by_role("textbox", name="Message")
        box.fill(text)
        return self.answer(lambda: box.press("Enter"))

    def exchange(self, text, reply, page=None):
        self.ask(text, page).say(reply).end()
        expect((page or self.page).get_by_role("button", name="Send")).to_be_visible()

    def _give_status(self, route):
        if self.status is None:
            route.abort()
        else:
            route.fulfill(body=msgspec.json.encode(self.status), content_type="application/json")

    def _pass_on(self, route):
        self.sent.append(route.request.post_data_json)
        route.continue_(url=f"http://127.0.0.1:{self._server.server_port}/completions")
