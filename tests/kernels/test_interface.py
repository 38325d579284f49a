"""What we declare of ggml's private interface, against the headers that it was built from."""

import re
import subprocess

from tests.kernels.host import ROOT
from tokenloom.worker.kernels.extension import WEIGHT_TYPES
from tokenloom.worker.kernels.graph import Tensor

NATIVE = ROOT / "worker/kernels/native"

STRUCTS = {
    "Tensor": "ggml_tensor",
    "ComputeParams": "ggml_compute_params",
    "BufferType": "ggml_backend_buffer_type",
    "Buffer": "ggml_backend_buffer",
}
# The other fields of these two are in their `iface`.
PLAIN_FIELDS = {"BufferType": {"device", "context"}, "Buffer": {"buft", "context", "size", "usage"}}
METHODS = {
    ("TensorTraits", "tensor_traits"): ("work_size", "compute_forward"),
    ("ExtraBufferType", "extra_buffer_type"): ("supports_op", "get_tensor_traits"),
}


def fields_of(struct):
    body = re.search(rf"struct {struct} {{\n(.*?)\n(}};|\n)", (NATIVE / "ggml.h").read_text(), re.S)
    lines = [line.partition(";")[0] for line in body[1].splitlines()]
    names = (
        re.findall(r"\(\*(\w+)\)", s) or re.findall(r"(\w+)(?:\[\d+])?(?:,|$)", s) for s in lines
    )
    return [name for some in names for name in some]


def facts():
    for ours, theirs in STRUCTS.items():
        yield f"sizeof(tokenloom::{ours}) == sizeof({theirs})"
        for field in fields_of(ours):
            inner = "" if field in PLAIN_FIELDS.get(ours, [field]) else "iface."
            yield f"offsetof(tokenloom::{ours}, {field}) == offsetof({theirs}, {inner}{field})"
            yield f"sizeof(tokenloom::{ours}::{field}) == sizeof({theirs}{{}}.{inner}{field})"
    for (ours, theirs), methods in METHODS.items():
        for method in methods:  # a pointer to a virtual method holds its place in the table
            yield f"same(&tokenloom::{ours}::{method}, &ggml::cpu::{theirs}::{method})"
    for name, number in {**WEIGHT_TYPES, "F32": 0, "I32": 26}.items():
        yield f"int(tokenloom::Type::{name}) == GGML_TYPE_{name} && GGML_TYPE_{name} == {number}"
    yield "GGML_BACKEND_DEVICE_TYPE_CPU == 0"
    yield "tokenloom::UNARY_GELU == GGML_UNARY_OP_GELU && GGML_OP_NONE == 0"
    for (ours, _), theirs in zip(Tensor._fields_, fields_of("Tensor"), strict=False):
        yield f"offsetof(ggml_tensor, {theirs}) == {getattr(Tensor, ours).offset}"


def test_every_size_offset_and_constant(llama_source, tmp_path):
    checks = [f'if (!({fact})) std::puts("{fact}");' for fact in facts()]
    assert len(checks) > 100
    (tmp_path / "check.cpp").write_text(
        f'#include "{NATIVE}/ggml.h"\n#include "traits.h"\n#include <cstdio>\n#include <cstring>\n'
        "bool same(auto a, auto b) { return std::memcmp(&a, &b, sizeof a) == 0; }\n"
        f"int main() {{ {' '.join(checks)} }}"
    )
    folders = [f"-I{llama_source}/ggml/{each}" for each in ("include", "src", "src/ggml-cpu")]
    subprocess.run(["c++", "-std=c++20", "-O1", *folders, "check.cpp"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out", text=True) == ""
