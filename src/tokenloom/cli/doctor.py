"""`tokenloom doctor`."""

from importlib.metadata import version

from tokenloom.cli.flags import ConfigFlag, TotalMemory, WorkerFlags
from tokenloom.cli.given import file_reader
from tokenloom.cli.terminal import printable
from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.hardware import available_memory, format_size, usable_cores
from tokenloom.worker.config import WorkerConfig


def doctor(
    model: str | None = None,
    *,
    config: ConfigFlag = None,
    total_memory_mb: TotalMemory = None,
    settings: WorkerFlags = None,
) -> None:
    """Check how llama.cpp was built, the kernels and GPUs in use, and how MODEL fits and chats.

    With --config, it checks that file, and shows how the memory is divided among its models.

    Parameters
    ----------
    model
        A model to check, with the workers' flags. One that is not here yet is downloaded.
    """
    from tokenloom.launch.chat_findings import check_chat
    from tokenloom.launch.doctor import Finding, check_fit, check_gpus, find_cards
    from tokenloom.launch.file_findings import check_file
    from tokenloom.models.resolve import resolve_model
    from tokenloom.worker.kernels.selection import load_kernels
    from tokenloom.worker.llama.devices import backends, cpu_features, find_gpus
    from tokenloom.worker.startup.embedder import LoadedEmbedder, find_pooling
    from tokenloom.worker.startup.projection import find_projector

    of_file = []
    if config:  # first, because looking for GPUs here would take some of their memory
        read = file_reader(config, settings, model=model, total_memory_mb=total_memory_mb)
        of_file = check_file(read())
    settings = settings or WorkerConfig()
    gpus, memory = find_gpus(settings), available_memory()
    kernels = load_kernels()
    binding = f"llama-cpp-python {version('llama-cpp-python')}"
    findings = [
        Finding("build", f"{binding}, with the back ends {', '.join(backends())}"),
        Finding("flags", cpu_features()),
        Finding("kernels", kernels.problem or f"our own, for {kernels.name}; self-check passed"),
        Finding("host", f"{usable_cores()} cores, {format_size(memory)} of memory available"),
        check_gpus(backends(), gpus, find_cards()),
    ]
    if config:
        findings += of_file
    elif model:
        path = resolve_model(model, with_projector=not settings.mmproj)
        if pooling := find_pooling(path, settings):
            embedder = LoadedEmbedder(path, settings, 0, pooling)
            findings.append(Finding("model", embedder.description))
        else:
            findings += [check_fit(path, settings), *check_chat(path, settings)]
            if projector := find_projector(path, settings):
                findings.append(Finding("images", f"the projector is {projector}"))
    else:
        findings.append(Finding("model", "name one to see whether it fits: tokenloom doctor MODEL"))
    for subject, text, fix in findings:
        for number, line in enumerate(text.splitlines()):
            print(f"{'' if number else subject:7} {printable(line)}")
        for line in (fix or "").splitlines():
            print(f"  fix: {line}")
    if problems := dict.fromkeys(finding.subject for finding in findings if finding.fix):
        raise StartupError(f"see the fix for the {' and the '.join(problems)} above")
