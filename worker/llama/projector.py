"""A multimodal projector, which llama.cpp's mtmd library runs to turn images into embeddings."""

import ctypes
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from greenlet import getcurrent, greenlet

from tokenloom.models.llama.binding import REINSTALL
from tokenloom.models.llama.header import check_complete
from tokenloom.models.llama.library import capture_log, take_error
from tokenloom.models.parts import sample_of
from tokenloom.models.tokenizer import short_hash
from tokenloom.protocol.engine.images import MeasureImage
from tokenloom.protocol.errors import InvalidRequest, RequestFailed, StartupError
from tokenloom.protocol.images import check_image_size
from tokenloom.runtime.helpers import lower_thread_priority
from tokenloom.worker.backend import EncodedChunk, Grid
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.kernels.adoption import AdoptedWeights
from tokenloom.worker.kernels.graph import Tensor
from tokenloom.worker.llama.model import Model

_WAIT_SECONDS = 0.005  # for an image to be prepared, before the loop looks at its messages again
_SLOWEST_CELLS_PER_SECOND = 100
_DEAR = (b"MUL_MAT", b"MUL_MAT_ID", b"FLASH_ATTN_EXT", b"CONV_2D")


class Projector:
    """The `Encoder` over an mmproj file.

    An image is decoded and resized on another thread. The projector's graph then runs on the
    loop's own thread, in a greenlet that is left between two nodes whenever a slice is over. A
    second thread would have a second OpenMP team, and the two would slow each other's barriers.
    """

    def __init__(self, path: Path, model: Model, config: WorkerConfig, threads: int) -> None:
        """Loads the file, or raises `StartupError` if it is not a projector for this model."""
        # Only a worker with images needs Pillow. Imported with the first, it would stall a step.
        from tokenloom.models.image_files import decode

        self._decode = decode
        check_complete(path)
        self.mtmd = mtmd = _open_library()
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads = bool(model.gpu_layers), threads
        params.print_timings = params.warmup = False
        params.image_min_tokens = config.image_min_tokens or -1
        params.image_max_tokens = config.image_max_tokens or -1
        if model.gpu_layers:
            params.device = model.placement.gpus[0].handle
        else:
            params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)
        self._weights = AdoptedWeights(model.kernels)
        self._is_cut_short = False  # the latest graph
        self._params = params  # which keeps the callback alive
        self.handle = mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params)
        if not (self.handle and mtmd.mtmd_support_vision(self.handle)):
            cause = "it is not for images" if self.handle else take_error()
            raise StartupError(
                f"cannot use the projector {path} ({cause}); give --mmproj the one that was made "
                f"with {model.name}"
            )
        settings = repr((config.image_min_tokens, config.image_max_tokens)).encode()
        self.digest = short_hash(sample_of(path) + settings)
        self.uses_mrope = bool(mtmd.mtmd_decode_use_mrope(self.handle))
        self.slice_ends = np.inf  # when the greenlet that is in the graph has to leave it
        self._width = llama_cpp.llama_model_n_embd_inp(model.handle)
        self._preparer = ThreadPoolExecutor(1, "images", lower_thread_priority)

    def lay_out(self, size: MeasureImage) -> list[int]:
        """Returns the pieces of an `ImageLayout` for this size, or none if it cannot be taken."""
        try:
            check_image_size(size.width, size.height, 0)
            chunks = _Chunks(self, size.width, size.height, None)
        except InvalidRequest:
            return []
        pieces: list[int] = []
        for chunk in chunks:
            count = ctypes.c_size_t(self.mtmd.mtmd_input_chunk_get_n_tokens(chunk))
            if chunks.is_image(chunk):
                pieces.append(-count.value)
            elif count.value:
                tokens = self.mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                pieces += tokens[: count.value]
                if min(pieces[-count.value :]) < 0:  # mtmd found no such marker in the vocabulary
                    return []
        return pieces

    def start(self, file: bytes, number: int) -> "_Encoding":
        """Begins on an image. Errors call it by its `number`."""
        return _Encoding(self, self._preparer.submit(self._prepare, file, number))

    def encode(self, chunk: Any) -> EncodedChunk:
        """Runs the graph on one chunk of an image. Raises `RequestFailed`."""
        mtmd, cells = self.mtmd, self.mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        self._is_cut_short = False
        if mtmd.mtmd_encode_chunk(self.handle, chunk):
            raise RequestFailed(f"the projector failed on an image: {take_error()}")
        if not self._is_cut_short:
            self._weights.release_originals()
        made = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self.handle), (cells, self._width))
        is_causal = not mtmd.mtmd_decode_use_non_causal(self.handle, chunk)
        return EncodedChunk(made.copy(), self._grid(chunk) if self.uses_mrope else None, is_causal)

    def _prepare(self, file: bytes, number: int) -> "_Chunks":
        image = self._decode(file, number)
        return _Chunks(self, *image.size, image.tobytes())

    def _grid(self, chunk: Any) -> Grid:
        mtmd, cells = self.mtmd, self.mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        grids = []
        for start in (0, 1):
            found = (mtmd.mtmd_decoder_pos * cells)()
            image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
            mtmd.mtmd_helper_image_get_decoder_pos(image, start, found)
            t, x, y, z = np.frombuffer(found, np.int32).reshape(cells, 4).T
            grids.append(np.stack([t, y, x, z]))
        return Grid(grids[0], grids[1] - grids[0], mtmd.mtmd_input_chunk_get_n_pos(chunk))

    def _on_node(self, node: int, is_asking: bool, _user_data: int) -> bool:
        """Has ggml stop after each dear node, and leaves the graph there if the slice is over."""
        if is_asking:
            self._weights.adopt(node)
            return Tensor.from_address(node).operation_name in _DEAR
        if time.perf_counter() >= self.slice_ends and (loop := getcurrent().parent):
            self._is_cut_short = not loop.switch()
        return not self._is_cut_short


class _Chunks:
    """What mtmd cuts an image into. Without `pixels`, the chunks can only be counted."""

    def __init__(self, projector: Projector, width: int, height: int, pixels: bytes | None) -> None:
        self._mtmd = mtmd = projector.mtmd
        self._handle = mtmd.mtmd_input_chunks_init()
        bitmap = mtmd.mtmd_bitmap_init(
            width,
            height,
            ctypes.cast(pixels or 0, ctypes.POINTER(ctypes.c_uint8)),  # type: ignore[arg-type]
        )
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        code = mtmd.mtmd_tokenize(projector.handle, self._handle, ctypes.byref(text), bitmaps, 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if code:
            raise InvalidRequest(f"the model cannot take this image ({take_error()}); resize it")

    def __iter__(self) -> Iterator[Any]:
        count = self._mtmd.mtmd_input_chunks_size(self._handle)
        return (self._mtmd.mtmd_input_chunks_get(self._handle, n) for n in range(count))

    def __del__(self) -> None:
        self._mtmd.mtmd_input_chunks_free(self._handle)

    def is_image(self, chunk: Any) -> bool:
        kind = self._mtmd.mtmd_input_chunk_get_type(chunk)
        return bool(kind == self._mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE)


class _Encoding:
    """One image on its way through a projector."""

    def __init__(self, projector: Projector, prepared: Future[_Chunks]) -> None:
        self.longest_slice = 0.0
        self._projector, self._prepared = projector, prepared
        self._graph: greenlet | None = None  # once the image is prepared
        self._is_wanted = True

    def advance(self, seconds: float, may_wait: bool) -> list[EncodedChunk] | None:
        """Works for about `seconds`, and returns the chunks once all are done."""
        if self._graph is None:
            if wait([self._prepared], _WAIT_SECONDS * may_wait).done:
                cells = map(
                    self._projector.mtmd.mtmd_input_chunk_get_n_tokens, self._prepared.result()
                )
                self.longest_slice = max(cells) / _SLOWEST_CELLS_PER_SECOND
                self._graph = greenlet(self._encode_all)
            return None
        self._projector.slice_ends = time.perf_counter() + seconds
        return self._graph.switch(True) or None

    def cancel(self) -> None:
        """Gives the image up. If it is in the graph, that is left, because mtmd holds a lock."""
        self._prepared.cancel()
        self._is_wanted = False
        while self._graph:
            self._graph.switch(False)

    def _encode_all(self, _goes_on: bool) -> list[EncodedChunk]:
        chunks, encoded = self._prepared.result(), list[EncodedChunk]()
        for chunk in filter(chunks.is_image, chunks):
            if encoded and time.perf_counter() >= self._projector.slice_ends:
                (getcurrent().parent or getcurrent()).switch()  # a GPU's graph is not left halfway
            if self._is_wanted:
                encoded.append(self._projector.encode(chunk))
        return encoded


def _open_library() -> Any:
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError):
        raise StartupError(
            f"llama.cpp was built without its multimodal library; run `make setup` or `{REINSTALL}`"
        ) from None
    capture_log(mtmd_cpp.mtmd_helper_log_set)
    return mtmd_cpp
