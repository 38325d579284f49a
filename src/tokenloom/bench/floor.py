"""`llama_decode` alone over the same batches: no sampling, no sockets, no text."""

import time

from tokenloom.bench.rounds import Round
from tokenloom.bench.servers import Settings
from tokenloom.bench.workloads import Chat
from tokenloom.worker.backend import Batch
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.model import Model
from tokenloom.worker.llama.sizing import open_context


class Floor:
    """A baseline that loads the model in this process, and times only its decode calls."""

    def __init__(self, settings: Settings) -> None:
        config = WorkerConfig(
            threads=settings.threads,
            max_seqs=settings.slots,
            kv_tokens=settings.kv_tokens,
            prefix_cache=False,
        )
        self._model = Model(settings.model, config)
        self._context = open_context(self._model, config)

    def run(self, chats: list[Chat]) -> Round:
        """Times the batches that the chats need. Each has one turn, and answers of one length."""
        started, rows, batch = time.perf_counter(), 0, Batch()
        prompts = [chat[0].tokens for chat in chats]
        for slot, prompt in enumerate(prompts):
            if len(batch.tokens) + len(prompt) > self._context.shape.batch_tokens:
                rows += len(self._context.decode(batch))
                batch = Batch()
            batch.add(slot, 0, prompt, outputs=1)
        rows += len(self._context.decode(batch))
        for step in range(chats[0][0].new_tokens - 1):
            batch = Batch()
            for slot, prompt in enumerate(prompts):
                batch.add(slot, len(prompt) + step, [prompt[step % len(prompt)]], outputs=1)
            rows += len(self._context.decode(batch))
        seconds = time.perf_counter() - started
        for slot in range(len(prompts)):
            self._context.memory.remove(slot)
        return Round(seconds=seconds, tokens=rows, finished=len(chats))

    def close(self) -> None:
        """Frees the llama.cpp context and the model."""
        self._context.close()
        self._model.close()
