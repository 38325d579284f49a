"""Stepping an engine by hand, and collecting what it says."""

from collections import defaultdict

from tokenloom.protocol.engine.requests import SamplingParams, TokenizedGenerateReqInput
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.startup.loaded_model import LoadedModel


def generate_message(rid, prompt=(1, 2, 3), fields=None, **sampling):
    return TokenizedGenerateReqInput(
        rid=rid,
        input_ids=list(prompt),
        sampling_params=SamplingParams(**{"ignore_eos": True, "max_new_tokens": 8, **sampling}),
        **{"stream": True, **(fields or {})},
    )


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.gateway = engine.attach(takes_reports=True)
        self.rows = defaultdict(list)

    def cached(self, rid):
        return self.rows[rid][-1].cached_tokens

    def add(self, rid, *arguments, **options):
        self.engine.add(self.gateway, rid, generate_message(rid, *arguments, **options))
        return self

    def abort(self, *rids):
        self.engine.abort(self.gateway, list(rids))

    def report(self):
        return self.engine.take_report(self.gateway, force=True)

    def step(self):
        self.engine.step()
        frame = self.engine.take_frame(self.gateway)
        for row in frame.outputs() if frame else ():
            self.rows[row.rid].append(row)
        return frame

    def run(self):
        self.step()
        while self.engine.has_work or self.engine.awaits_thread:
            self.step()
        return self

    def tokens(self, rid):
        return [token for row in self.rows[rid] for token in row.output_ids]

    def logprobs(self, rid):
        return [value for row in self.rows[rid] for value in row.output_token_logprobs]

    def finish(self, rid):
        (details,) = [row.finish_details for row in self.rows[rid] if row.finish_reason]
        return details

    def answer(self, prompt, **options):
        """Run one request to its end, and give its id."""
        rid = str(len(self.rows))
        self.add(rid, prompt, **options).run()
        return rid


def real_engine(path, **settings):
    config = WorkerConfig(**{"threads": 1, "kv_tokens": 1024, "max_seqs": 4} | settings)
    loaded = LoadedModel(path, config, 0)
    driver = Driver(loaded.engine)
    driver.context, driver.kv_fingerprint = loaded.context, loaded.kv_fingerprint
    return driver
