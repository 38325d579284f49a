"""Making the proposer that the settings ask for, or saying why it cannot work."""

from dataclasses import replace

from tokenloom.models.resolve import resolve_model
from tokenloom.protocol.engine.reports import Speed
from tokenloom.protocol.errors import StartupError
from tokenloom.worker.config import WorkerConfig
from tokenloom.worker.llama.context import Context
from tokenloom.worker.llama.model import Model
from tokenloom.worker.speculation.draft_model import DraftModelProposer
from tokenloom.worker.speculation.ngram import NgramProposer
from tokenloom.worker.speculation.proposer import Proposer
from tokenloom.worker.speculation.sessions import Eagle3Session, MtpSession
from tokenloom.worker.startup.calibration import measure_speed

_RECURRENT_DRAFT_TOKENS = 3  # each costs every slot another copy of its state
_MOST_PADDING = 256  # tokens by which one vocabulary may go on beyond the other
# llama.cpp aborts when asked for the layer inputs of a graph that does not mark them.
_EAGLE3_TARGETS = (
    *("llama", "qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen35", "qwen35moe"),
    *("gpt-oss", "gemma4", "granite", "lfm2", "minimax-m2", "nemotron_h"),
)


def proposer_kind(model: Model, config: WorkerConfig) -> str:
    """Returns the value of `--speculate`, or the default that suits the model and the settings."""
    if config.speculate:
        return config.speculate
    if config.draft:
        return "draft"
    return "ngram" if model.rewinds_freely and not config.device_sampling else "off"


def rewind_needed(model: Model, config: WorkerConfig) -> int:
    """Returns by how many tokens recurrent state must be able to go back for rejected drafts."""
    if model.rewinds_freely or proposer_kind(model, config) == "off":
        return 0
    return config.draft_tokens or _RECURRENT_DRAFT_TOKENS


def open_proposer(
    target: Context, config: WorkerConfig, speed: Speed
) -> tuple[Proposer | None, Context | None]:
    """Builds the proposer that the settings ask for, and returns it with its head's context.

    The prefix cache must move a head's cells with the target's. Either result may be None.
    """
    model, kind = target.model, proposer_kind(target.model, config)
    if kind == "off":
        return None, None
    context = open_draft_context(target, load_draft(model, config), config)
    proposer: Proposer
    if context is None:
        proposer = NgramProposer()
    elif kind == "draft":
        size = min(target.vocabulary_size, context.vocabulary_size)
        proposer = DraftModelProposer(context, size, measure_speed(context))
    else:
        head_seconds = speed.step * 2 / model.layers + speed.row  # a guess, until it has drafted
        proposer = (MtpSession if kind == "mtp" else Eagle3Session)(target, context, head_seconds)
    proposer.most_tokens = int(min(proposer.most_tokens, target.rewind_tokens))
    return proposer, None if kind == "draft" else context


def open_draft_context(
    target: Context, draft: Model | None, config: WorkerConfig
) -> Context | None:
    """Makes the context of a draft model or a head, or returns None if the proposer has none.

    Raises `StartupError` if the proposer cannot work with this model.
    """
    model, kind = target.model, proposer_kind(target.model, config)
    if kind != "off" and not target.rewind_tokens:
        raise StartupError(
            f"a {model.architecture} model cannot take back rejected tokens; use --speculate off"
        )
    shape = replace(target.shape, rewind_tokens=0)
    if kind == "mtp":
        if not model.has_mtp_layers:
            raise StartupError(f"{model.path} has no MTP layers; use --speculate ngram or draft")
        return Context(model, replace(shape, is_mtp_head=True))
    if draft is None:
        return None
    if kind == "eagle3":
        _check_eagle3(model, draft)
        return Context(draft, shape, target=target)
    _check_draft_model(draft)
    return Context(draft, replace(shape, shares_cells=False, keeps_old_windows=True))


def load_draft(model: Model, config: WorkerConfig) -> Model | None:
    """Loads the model that `--draft` names on the same GPUs as `model`, if one is to be used."""
    if not config.draft or proposer_kind(model, config) == "off":
        return None
    placement = replace(model.placement, gpu_layers=config.gpu_layers, cpu_experts=frozenset())
    draft = Model(resolve_model(config.draft), config.for_draft(), placement, model.is_outline)
    if not model.is_outline:
        _check_vocabulary(model, draft)
    return draft


def _check_vocabulary(model: Model, draft: Model) -> None:
    ours, theirs = model.tokenizer.pieces, draft.tokenizer.pieces
    differing = next(
        (n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None
    )
    if differing is not None or abs(len(ours) - len(theirs)) > _MOST_PADDING:
        how = f"it has {len(theirs)} tokens, not {len(ours)}"
        raise StartupError(
            f"the vocabulary of --draft is not the model's: "
            f"{how if differing is None else f'they differ at token {differing}'}; "
            "use a draft of the same family"
        )


def _check_draft_model(draft: Model) -> None:
    if draft.architecture == "eagle3":
        raise StartupError(f"{draft.path} is an EAGLE-3 head; add --speculate eagle3")
    draft.check_generates_text()
    if not draft.rewinds_freely:
        raise StartupError("a recurrent model cannot be a draft; use one with attention alone")


def _check_eagle3(model: Model, head: Model) -> None:
    if head.architecture != "eagle3":
        raise StartupError(f"{head.path} is not an EAGLE-3 head; use --speculate draft")
    if model.architecture not in _EAGLE3_TARGETS:
        raise StartupError(
            f"llama.cpp does not expose the hidden states of a {model.architecture} model; "
            "use --speculate ngram or draft"
        )
    fits = head.setting("target_hidden_size") == str(model.width)
    fits &= head.vocabulary_size == model.vocabulary_size
    if not fits or not all(0 <= layer < model.layers for layer in head.target_layers):
        raise StartupError(
            f"{head.path} was made for a model of another shape; use this one's head"
        )
