"""Runs in which KV state moves between workers."""

from tests.simulation.nodes import Worker
from tests.simulation.world import Asked, World
from tokenloom.protocol.client_wire import Chunk
from tokenloom.protocol.options import CallOptions, GenerationOptions
from tokenloom.runtime.prefix_tree import PrefixTree, pack

_LETTERS = "abcdefghijklmnopqrstuvwxyz"


class Transfers(World):
    """Long prefixes move, under any policy and roles, over links that damage and lose them."""

    row_seconds = 0.001

    def __init__(self, seed):
        self.policy = ("cache-aware", "round-robin", "least-load")[seed % 3]
        self._roles = ["both"] if seed % 2 else ["prefill", "decode", "both"]
        super().__init__(seed, workers=2 + seed % 4, requests=40)
        self._openings = ["".join(self.rng.choices(_LETTERS, k=n)) for n in (40, 70, 70)]
        self._damage = self.rng.choice([0, 0.03, 0.1])
        self._fault_seconds *= 2

    def next_role(self):
        return self._roles[self.tally["workers started"] % len(self._roles)]

    def next_request(self):
        asked = super().next_request()
        if self.rng.random() < 0.15:  # so that prefixes keep being computed for the first time
            self._openings[self.rng.randrange(3)] = "".join(self.rng.choices(_LETTERS, k=70))
        return asked._replace(text=self.rng.choice(self._openings) + asked.text[-4:])

    def tamper(self, payload):
        rng = self.rng
        if rng.random() >= self._damage:
            return [payload]
        # A digest of a cell, since the model's memory would not take just any bytes.
        place = payload.rfind(b"\xce", 0, -1) + 1
        flipped = payload[:place] + bytes([payload[place] ^ 1]) + payload[place + 1 :]
        return rng.choice([[], [payload, payload], [flipped]])

    def cause_trouble(self):
        alive = [worker for worker in self.workers if worker.is_alive]
        super().cause_trouble()
        for worker in alive:
            self.tally[f"{worker.role} workers killed"] += not worker.is_alive
            if worker.peers:
                worker.peers.is_firewalled = self.rng.random() < 0.05


class RollingRestarts(World):
    """Each worker is replaced in turn, under chats. Next to no token is computed a second time."""

    asks_for_progress = False
    host_bytes, row_seconds = 1 << 20, 0.001

    def __init__(self, seed):
        super().__init__(seed, workers=2 + seed % 2, requests=1, routers=1)
        self._everybody, self._old = list(self.workers), list(self.workers)
        self._tokens, self._distinct = PrefixTree(), 0

    def run(self):
        super().run()
        computed = sum(each.engine.stepper.prefilled_tokens for each in self._everybody)
        assert computed <= 1.05 * self._distinct, (
            f"of {computed}, {self._distinct} were new, and the rest computed again"
        )
        return self

    def takes_part(self):
        return True

    def _ask(self):
        for number in range(4):
            self.clock.after(1 + number / 10, self._turn, self._say(50), 5)

    def _say(self, length):
        return "".join(self.rng.choices(_LETTERS, k=length))

    def _turn(self, text, turns_left):
        """Asks for so much that an answer is often under way when its worker is stopped."""
        options = GenerationOptions(max_new_tokens=10, seed=turns_left, top_k=1, ignore_eos=True)
        self.start(self.clients[0], Asked(text, "ids", CallOptions(priority=turns_left), options))

    def judge(self, asked, replies):
        prompt, before = asked.ids(self.releases[0]), self._tokens.held_tokens
        answer = [token for each in replies if isinstance(each, Chunk) for token in each.token_ids]
        self._tokens.add(b"", pack(prompt), None)
        self._distinct += self._tokens.held_tokens - before
        self._tokens.add(b"", pack(prompt + answer[:-1]), None)
        if (turns_left := asked.call.priority - 1) > 0:
            text = asked.text + "".join(each.text for each in replies) + self._say(2)
            self.clock.after(self.rng.random(), self._turn, text, turns_left)
        self.tally["chats ended"] += not turns_left
        self.unasked = int(self.tally["chats ended"] < 4)
        return super().judge(asked, replies)

    def excuse(self, asked, error):
        raise AssertionError(f"a restart cost a request: {error}")

    def cause_trouble(self):
        if self._old:
            self.clock.after(1.2, self._restart_next)

    def _restart_next(self):
        old, new = self._old.pop(), Worker(self)
        self._everybody.append(new)
        self.workers[self.workers.index(old)] = new
        self.tally["workers stopped"] += 1
        self.clock.after(0.3, old.leave)
        self.cause_trouble()
