"""Seeded English for the workloads in which the words matter."""

import random

_WHO = ["baker", "pilot", "gardener", "engineer", "violinist", "surgeon", "fisherman", "librarian"]
_DID = ["repaired", "painted", "borrowed", "measured", "sold", "inspected", "carried", "sketched"]
_KIND = ["rusty", "enormous", "fragile", "ancient", "narrow", "polished", "forgotten", "crooked"]
_WHAT = ["bicycle", "telescope", "bridge", "lantern", "piano", "clock", "canoe", "staircase"]
_WHEN = [
    *("before the storm arrived", "on a cold Tuesday morning", "during the harvest festival"),
    *("while the village slept", "after a long argument", "in the spring of that year"),
    *("as the last train left", "without telling anyone", "at the mayor's request"),
]


def sentence(rng: random.Random) -> str:
    """Returns a sentence of about ten words."""
    who, did, kind, what, when = map(rng.choice, (_WHO, _DID, _KIND, _WHAT, _WHEN))
    return f"The {who} {did} the {kind} {what} {when}."


def to_edit(rng: random.Random, sentences: int) -> str:
    """Returns a prompt to copy from: a text with one typo, and the start of its corrected copy."""
    text = " ".join(sentence(rng) for _ in range(sentences))
    start = " ".join(text.split()[:3])
    return (
        f"Draft {rng.randrange(1000)}:\n{text.replace(' the ', ' teh ', 1)}\n\nCorrected:\n{start}"
    )


def opening(rng: random.Random) -> str:
    """Returns the start of a story, for the model to continue freely."""
    return f"{sentence(rng)} Nobody could have guessed that"
