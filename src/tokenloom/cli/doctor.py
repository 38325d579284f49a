"""`tokenloom doctor`."""

from importlib.metadata import version
from typing import Annotated

from cyclopts import Parameter, validators

from tokenloom.cli.ask import printable
from tokenloom.hardware import available_memory, format_size, usable_cores
from tokenloom.protocol.errors import StartupError


def doctor(
    model: str | None = None,
    *,
    kv_tokens: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
) -> None:
    """Check how llama.cpp was built, which kernels and GPUs are used, and whether MODEL fits.

    Parameters
    ----------
    model
        A model to check. One that is not here yet is downloaded.
    kv_tokens
        The KV cache that has to fit beside it. Default: 4096.
    """
    from tokenloom.doctor import Finding, check_fit, check_gpus, find_cards
    from tokenloom.models.llama.footprint import measure_footprint
    from tokenloom.models.resolve import resolve_model
    from tokenloom.worker.kernels.selection import load_kernels
    from tokenloom.worker.llama.devices import backends, cpu_features, find_gpus

    gpus, memory = find_gpus(), available_memory()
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
        findings.append(check_fit(measure_footprint(resolve_model(model)), kv_tokens, gpus, memory))
    else:
        findings.append(Finding("model", "name one to see whether it fits: tokenloom doctor MODEL"))
    for subject, text, fix in findings:
        print(f"{subject:7} {printable(text)}")
        for line in (fix or "").splitlines():
            print(f"  fix: {line}")
    if problems := [finding.subject for finding in findings if finding.fix]:
        raise StartupError(f"see the fix for the {' and the '.join(problems)} above")
