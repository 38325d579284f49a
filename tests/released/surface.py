"""Lists the public surface of whichever tokenloom is imported, one fact on each line.

After a deliberate addition: python -m tests.released.surface > tests/released/surface.txt
"""

import dataclasses
import importlib
import inspect
import os
import re
import typing
from pathlib import Path

import msgspec
import yaml
from starlette.testclient import TestClient

import tokenloom
from tokenloom.asgi import create_app
from tokenloom.cli import build_app
from tokenloom.protocol.status import Latencies

_MODULES = ("tokenloom", "tokenloom.asgi", "tokenloom.worker.plugins")
_SOURCE = Path(tokenloom.__file__).parent


def list_surface():
    lines = [*_python(), *_commands(), *_variables(), *_http(), *_chart()]
    return "".join(f"{line}\n" for line in sorted(set(lines)))


def _python():
    for module in map(importlib.import_module, _MODULES):
        for name in module.__all__:
            yield from _describe(f"python {module.__name__}.{name}", getattr(module, name))


def _describe(name, value):
    yield name
    if inspect.isfunction(value):
        yield from _parameters(name, value)
    elif inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("tokenloom")]
        yield from (f"{name} is a {base.__name__}" for base in ours[1:] if base.__name__[0] != "_")
        yield from (f"{name}.{field} is field {n}" for n, field in enumerate(_fields(value)))
        for member in {member for base in ours for member in vars(base)} - set(_fields(value)):
            if member == "__init__" and not _fields(value):
                yield from _parameters(name, value.__init__)
            elif not member.startswith("_"):
                yield from _describe(f"{name}.{member}", inspect.getattr_static(value, member))


def _fields(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"]
    return getattr(kind, "__struct_fields__", getattr(kind, "_fields", ()))


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.kind is each.VAR_KEYWORD:
            (keywords,) = typing.get_args(each.annotation)
            yield from (f"{name}({keyword}=)" for keyword in keywords.__annotations__)
        elif each.kind is each.KEYWORD_ONLY:
            yield f"{name}({each.name}{default})"
        elif each.name != "self":
            yield f"{name}({each.name}{default}) is argument {place}"


def _commands():
    app = build_app()
    yield f"variable {app.config[0].prefix}FLAG, for each flag"
    for command in (name for name in app if not name.startswith("-")):
        for argument in app[command].assemble_argument_collection():
            flags = [name for name in argument.names if re.match(r"--?[\w-]+$", name)]
            yield from (f"command {command} {flag}" for flag in flags)
            if argument.index is not None:
                yield f"command {command} {argument.names[0]} is argument {argument.index}"


def _variables():
    for folder, _, files in os.walk(_SOURCE, followlinks=True):
        for text in (Path(folder, file).read_text() for file in files if file.endswith(".py")):
            names = re.findall(r'"((?:TOKENLOOM|OTEL|XDG)_[A-Z_]+)"', text)
            yield from (f"variable {name}" for name in names)


class _OneOfEverything:
    async def status(self):
        def filled(kind, **given):
            fields = (field for field in msgspec.structs.fields(kind) if field.required)
            return kind(**{f.name: f.type() for f in fields if f.name not in given}, **given)

        workers = [filled(tokenloom.WorkerStatus)]
        models = [filled(tokenloom.ModelStatus, latencies=Latencies())]
        status = filled(tokenloom.ClusterStatus, workers=workers, models=models)
        if hasattr(status, "tenants"):  # the first release has none
            limits = dict.fromkeys(
                ["max_open_requests", "tokens_per_minute", "remaining_tokens"], 1
            )
            usage = {"refusals": {"tokens": 1}, "usage": [tokenloom.TenantUsage("")]}
            status.tenants = [tokenloom.TenantStatus("", **limits, **usage)]
            models[0].state = "ready"
        return status


def _http():
    app = create_app(_OneOfEverything())
    yield from (f"route {method} {route.path}" for route in app.routes for method in route.methods)
    with TestClient(app) as http:
        http.get("/health")
        samples = re.findall(r"^(\w+)(\S*) ", http.get("/metrics").text, re.MULTILINE)
    for name, labels in samples:
        yield " ".join(["metric", name, *re.findall(r'(\w+)="', labels)])


def _chart():
    def keys(prefix, value):
        yield prefix
        for key, inner in value.items() if isinstance(value, dict) else ():
            yield from keys(f"{prefix}.{key}", inner)

    values = _SOURCE.parents[1] / "deploy/helm/tokenloom/values.yaml"
    yield from keys("helm values", yaml.safe_load(values.read_text()))


if __name__ == "__main__":
    print(list_surface(), end="")
