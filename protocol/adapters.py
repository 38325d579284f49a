"""LoRA adapters as a worker announces them, and which of them a request means."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from tokenloom.protocol.errors import InvalidRequest

FEATURE_PREFIX = "adapter "  # before its digest, among a worker's features


class Adapter(Struct, frozen=True, array_like=True):
    """An adapter's name, a digest of its file, and its scale for a request that chooses none."""

    name: str
    digest: str
    default_scale: float = 0.0


def choose_adapters(
    asked: Mapping[str, float] | None, offered: Sequence[Adapter]
) -> dict[str, float] | None:
    """Returns the scale of each adapter that applies, by digest, or None if none is offered.

    `asked` has names, digests or numbers in `offered`. Raises `InvalidRequest` for any other.
    """
    if asked is None:
        asked = {each.digest: each.default_scale for each in offered if each.default_scale}
    known = {str(number): each for number, each in enumerate(offered)}
    known |= {key: each for each in offered for key in (each.digest, each.name)}
    scales: dict[str, float] = {}
    for key, scale in asked.items():
        if scale and key not in known:
            names = ", ".join(repr(each.name) for each in offered) or "none"
            raise InvalidRequest(
                f"the model has no LoRA adapter {key[:80]!r}; it has {names}, and its workers take "
                "more with --lora NAME=FILE"
            )
        if scale:
            digest = known[key].digest
            scales[digest] = scales.get(digest, 0.0) + scale
    return dict(sorted(scales.items())) if offered else None
