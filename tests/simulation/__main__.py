import argparse
import gc
import logging
import time

from tests.simulation.scenarios import SCENARIOS

parser = argparse.ArgumentParser(description="Replay one seed, or make one long run.")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--scenario", choices=SCENARIOS, default="crashes")
parser.add_argument("--workers", type=int, help="this and the next two are only for crashes")
parser.add_argument("--requests", type=int)
parser.add_argument("--longest-answer", type=int)
options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
logging.disable()
gc.set_threshold(200_000)
started = time.monotonic()
world = SCENARIOS[options.pop("scenario")](**options).run()
print(f"every invariant held, in {time.monotonic() - started:.0f} s")
print(dict(sorted(world.tally.items())))
