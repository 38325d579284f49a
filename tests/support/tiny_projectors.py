"""Projectors with random weights for the tiny models, and images to show them."""

import base64
import io

import gguf
import numpy as np
from PIL import Image

from tests.support.tiny_models import WIDTH, random_tensors, to_halves, write_tensors

PATCH, SIDE, VISION = 4, 32, 64  # in pixels, in pixels, and the encoder's width
CONTROLS = ["<fake_token_around_image>", "<global-img>", "\n\n"]  # which mtmd looks up for tiles

_BLOCK = {
    **{f"attn_{name}.weight": (VISION, VISION) for name in ("q", "k", "v", "out")},
    **{f"attn_{name}.bias": (VISION,) for name in "qkv"},
    **{f"ln{number}.weight": (VISION,) for number in (1, 2)},
    "ffn_up.weight": (2 * VISION, VISION),
    "ffn_down.weight": (VISION, 2 * VISION),
}
_POSITIONS = {"v.position_embd.weight": ((SIDE // PATCH) ** 2, VISION)}
_OWN_TENSORS = {
    "idefics3": _POSITIONS | {"mm.model.fc.weight": (WIDTH, 4 * VISION)},  # cut into tiles
    "gemma3": _POSITIONS  # its cells attend to each other both ways
    | {"mm.input_projection.weight": (VISION, WIDTH), "mm.soft_emb_norm.weight": (VISION,)},
    "qwen2vl_merger": {  # of any size, with M-RoPE
        "v.patch_embd.weight.1": (VISION, 3, PATCH, PATCH),
        **{"mm.0.weight": (VISION, 4 * VISION), "mm.0.bias": (VISION,)},
        **{"mm.2.weight": (WIDTH, VISION), "mm.2.bias": (WIDTH,)},
    },
}


def write_projector(path, kind):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_image_size(SIDE)
    writer.add_vision_preproc_image_size(2 * SIDE)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(VISION)
    writer.add_vision_feed_forward_length(2 * VISION)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(2)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_use_gelu(True)
    shapes = {"v.patch_embd.weight": (VISION, 3, PATCH, PATCH), "v.post_ln.weight": (VISION,)}
    shapes |= {f"v.blk.0.{name}": shape for name, shape in _BLOCK.items()} | _OWN_TENSORS[kind]
    tensors = random_tensors(shapes)
    to_halves(tensors)
    write_tensors(
        writer,
        tensors | {name: random_tensors(shapes)[name] for name in shapes.keys() & _POSITIONS},
    )
    return path


def picture(seed, width=40, height=24):
    """Coloured squares."""
    squares = np.random.RandomState(seed).randint(0, 256, (3, 5, 3), np.uint8)
    return Image.fromarray(squares).resize((width, height), Image.Resampling.NEAREST)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"
