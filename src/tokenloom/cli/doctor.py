"""`tokenloom doctor`."""

from importlib.metadata import version

from tokenloom.cli.ask import printable
from tokenloom.cli.flags import WorkerFlags
from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.hardware import available_memory, format_size, usable_cores
from tokenloom.worker.config import WorkerConfig


def doctor(model: str | None = None, *, config: WorkerFlags = None) -> None:
    """Check how llama.cpp was built, the kernels and GPUs in use, and how MODEL fits and chats.

    Parameters
    ----------
    model
        A model to check, with the workers' flags. One that is not here yet is downloaded.
    """
    from tokenloom.launch.chat_findings import check_chat
    from tokenloom.launch.doctor import Finding, check_fit, check_gpus, find_cards
    from tokenloom.models.resolve import resolve_model
    from tokenloom.worker.kernels.selection import load_kernels
    from tokenloom.worker.llama.devices import backends, cpu_features, find_gpus
    from tokenloom.worker.startup.embedder import LoadedEmbedder, find_pooling
    from tokenloom.worker.startup.projection import find_projector

    config = config or WorkerConfig()
    gpus, memory = find_gpus(config), available_memory()
    kernels = load_kernels()
    binding = f"llama-cpp-python {version('llama-cpp-python')}"
    findings = [
        Finding("build", f"{binding}, with the back ends {', '.join(backends())}"),
        Finding("flags", cpu_features()),
        Finding("kernels", kernels.problem or f"our own, for {kernels.name}; self-check passed"),
        Finding("host", f"{usable_cores()} cores, {format_size(memory)} of memory available"),
        check_gpus(backends(), gpus, find_cards()),
    ]
    if model:
        path = resolve_model(model, with_projector=not config.mmproj)
        if pooling := find_pooling(path, config):
            findings.append(Finding("model", LoadedEmbedder(path, config, 0, pooling).description))
        else:
            findings += [check_fit(path, config), *check_chat(path, config)]
            if projector := find_projector(path, config):
                findings.append(Finding("images", f"the projector is {projector}"))
    else:
        findings.append(Finding("model", "name one to see whether it fits: tokenloom doctor MODEL"))
    for subject, text, fix in findings:
        for number, line in enumerate(text.splitlines()):
            print(f"{'' if number else subject:7} {printable(line)}")
        for line in (fix or "").splitlines():
            print(f"  fix: {line}")
    if problems := [finding.subject for finding in findings if finding.fix]:
        raise StartupError(f"see the fix for the {' and the '.join(problems)} above")
