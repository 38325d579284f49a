"""Finding a model, and how much memory it takes, without loading it.

The launcher runs this as a child, because asking a GPU for its memory takes some of it. It prints a
`Survey`, or a string that says what is wrong.
"""

import sys
from dataclasses import replace
from pathlib import Path

import msgspec

from tokenloom.models.parts import model_parts, stamp_of
from tokenloom.models.resolve import resolve_model
from tokenloom.models.template_file import read_template
from tokenloom.protocol.errors import TokenloomError
from tokenloom.protocol.survey import Sizes, Survey
from tokenloom.protocol.tasks import ModelTask
from tokenloom.runtime.children import exit_with_parent
from tokenloom.runtime.logs import set_up_logging
from tokenloom.worker.cache.digests import file_digest
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.buffers import Footprint
from tokenloom.worker.llama.devices import Gpu
from tokenloom.worker.llama.placement import given_gpus
from tokenloom.worker.startup.budget import with_margin
from tokenloom.worker.startup.embedder import embedder_footprint, find_pooling
from tokenloom.worker.startup.fitting import footprints
from tokenloom.worker.startup.gpu_sharing import group_gpus
from tokenloom.worker.startup.projection import find_projector


def survey(source: str, config: WorkerConfig, workers: int, will_serve: bool) -> Survey:
    """Downloads a model if need be, and measures it. Raises `StartupError`."""
    path = resolve_model(source, with_projector=not config.mmproj)
    if config.chat_template:
        read_template(config.chat_template)
    gpus, _ = given_gpus(config)
    names = list(dict.fromkeys(gpu.name for gpu in gpus))
    devices = [names] * workers
    if names and not (config.tensor_split or config.split_mode == "none"):
        devices = [list(group) for group in group_gpus(names, workers)]
        config = replace(config, device=",".join(devices[0]), main_gpu=0)
    task: ModelTask = "generate"
    if pooling := find_pooling(path, config):
        task = "rerank" if pooling == "rank" else "embed"
        least = wanted = embedder_footprint(path, config, pooling)
    else:
        least, wanted = footprints(path, config)
    if will_serve and config.kv_disk and not pooling:
        for part in model_parts(path):  # now, and not while the first request waits
            file_digest(part, config.kv_disk)
    return Survey(
        path=str(path),
        stamps={str(file): stamp_of(file) for file in _files(path, config)},
        task=task,
        takes_images=not pooling and bool(find_projector(path, config)),
        least=_sizes(least),
        wanted=_sizes(wanted),
        devices=devices,
        gpu_memory={name: _memory_of(gpus, name) for name in names},
    )


def _sizes(footprint: Footprint) -> Sizes:
    host = sum(sum(buffers) for gpu, buffers in footprint.items() if not gpu or gpu.is_unified)
    on_gpus = (with_margin(sum(buffers), gpu) for gpu, buffers in footprint.items() if gpu)
    return Sizes(with_margin(host, None), sum(on_gpus))


def _memory_of(gpus: list[Gpu], name: str) -> tuple[int, int]:
    memories = [gpu.memory() for gpu in gpus if gpu.name == name]  # an RPC server may have several
    return sum(each.free for each in memories), sum(each.total for each in memories)


def _files(model: Path, config: WorkerConfig) -> list[Path]:
    files = [*model_parts(model), *(each.path for each in config.adapters)]
    files += filter(None, [config.chat_template, find_projector(model, config)])
    return files + ([Path(config.draft)] if config.draft else [])


if __name__ == "__main__":
    exit_with_parent()
    set_up_logging("serve")
    request = tuple[str, WorkerConfig, int, bool]
    arguments = msgspec.json.decode(sys.argv[1], type=request, dec_hook=lambda kind, v: kind(v))
    try:
        answer: Survey | str = survey(*arguments)
    except TokenloomError as error:
        answer = str(error)
    print(msgspec.json.encode(answer).decode())
