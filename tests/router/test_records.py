"""A request is in one state at a time, and each field of a record has one module that writes it."""

import ast
import inspect
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.router_world import LENGTH, World
from tokenloom import router
from tokenloom.router.placement.load import Load
from tokenloom.router.records.requests import Request
from tokenloom.router.records.workers import Worker

ROUTER = Path(router.__file__).parent
MODULES = [
    ROUTER / "process.py",
    *(path for part in ("core", "placement", "sockets") for path in ROUTER.glob(f"{part}/*.py")),
]


def written(tree):
    """The attributes that code assigns to, or whose items it does, each with its owner's name."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(target, ast.Attribute):
                yield ast.unparse(target.value), target.attr


@pytest.mark.parametrize(
    ("record", "shared"), [(Request, "state"), (Worker, "ailment"), (Load, "slots")]
)
def test_each_field_has_one_writer(record, shared):
    (definition,) = ast.parse(inspect.getsource(record)).body
    fields = {name for _, name in written(definition)} | record.__annotations__.keys()
    writers = defaultdict(set)
    for method in definition.body:
        if isinstance(method, ast.FunctionDef) and method.name != "__init__":
            for _, name in written(method):
                writers[name].add("its own class")
    for path in MODULES:
        for owner, name in written(ast.parse(path.read_text())):
            if owner != "self" and name in fields:
                writers[name].add(path.name)
    assert writers[shared]
    assert {name: modules for name, modules in writers.items() if len(modules) > 1} == {}


def test_a_request_goes_through_its_states():
    world, states = World(workers=0), []
    world.ask(0)
    (request,) = world.state.dispatcher.requests.values()
    world.silent, world.is_detokenizing = {1}, False
    for event in (
        lambda: None,
        lambda: world.join_ours(0),
        lambda: world.emit([2]),
        lambda: world.lose(0),
        lambda: world.join_ours(1),
        lambda: world.report(1, liveness_checks=[request.rid]),
        lambda: world.emit([3], LENGTH),
    ):
        event()
        states.append(type(request.state).__name__)
    assert " ".join(states) == "Queued Prefilling Decoding Queued Confirming Prefilling Finishing"
