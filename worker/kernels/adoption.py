"""Giving our kernels the matrices of a projector, which mtmd loads only into plain memory.

Just before a product is computed, its node is pointed at a copy of the matrix in our layout.
"""

import ctypes
import mmap
import re
from ctypes import c_bool, c_size_t, c_void_p

from tokenloom.models.llama.library import c_function, cpu_device
from tokenloom.worker.kernels.graph import Graph, Tensor, tensor_size
from tokenloom.worker.kernels.selection import Kernels

_MATRICES = re.compile(rb"(v\.blk|mm)\..*\.weight")

_is_supported = c_function("ggml_backend_dev_supports_op", c_bool, c_void_p, c_void_p)


class AdoptedWeights:
    """The copies of one projector's matrices, each made when a graph first multiplies by it."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._types = kernels, kernels.weight_types
        self._owner = Graph(work_bytes=0)
        self._copies: dict[int, int] = {}  # by the original
        self._still_read: set[int | None] | None = set()  # until a whole graph has run

    def adopt(self, address: int) -> None:
        """Has a node read our copy of its matrix, if it is a product that our kernels make."""
        node = Tensor.from_address(address)
        if node.operation_name == b"MUL_MAT" and (copy := self._copy(node.sources[0])):
            original, node.sources[0] = node.sources[0], copy
            if not _is_supported(cpu_device(), address):
                node.sources[0] = original
        if self._still_read is not None:
            self._still_read.update(node.sources)

    def release_originals(self) -> None:
        """Gives back the memory of the matrices that a whole graph has read only through copies."""
        if self._still_read is None:
            return
        for original in self._copies.keys() - self._still_read:
            data, page = Tensor.from_address(original).data, mmap.PAGESIZE
            start, end = -(-data // page) * page, (data + tensor_size(original)) // page * page
            advice = c_void_p(start), c_size_t(max(end - start, 0)), mmap.MADV_DONTNEED
            ctypes.CDLL(None).madvise(*advice)
        self._still_read = None

    def _copy(self, address: int) -> int | None:
        weights, extension = Tensor.from_address(address), self._kernels.extension
        width, height, *others = weights.extents
        is_matrix = not weights.operation and others == [1, 1] and weights.type in self._types
        is_new = address not in self._copies and _MATRICES.fullmatch(weights.name)
        if extension and is_matrix and is_new:
            with extension.taking_weights(set(), for_encoder=True):
                self._copies[address] = self._owner.tensor_from(
                    weights.data, (height, width), weights.type, extension.buffer_type
                )
        return self._copies.get(address)
