"""What a call asks of the pool that it has come to: whether the pool can do it, and with what."""

from msgspec import structs

from tokenloom.protocol.adapters import choose_adapters
from tokenloom.protocol.errors import InvalidRequest
from tokenloom.protocol.options import GenerationOptions
from tokenloom.protocol.tasks import wrong_task
from tokenloom.router.core.offers import no_images, no_projector_now
from tokenloom.router.core.pool import Pool
from tokenloom.router.records.calls import Call, EmbedTask, GenerateTask, TokenizeTask
from tokenloom.router.records.workers import files_as_features
from tokenloom.router.tokenizer.jobs import PromptSettings

Prompted = GenerateTask | EmbedTask | TokenizeTask


def check_task(task: Prompted, pool: Pool) -> None:
    """Refuses a task that the pool's model is of the wrong kind for."""
    can, width = pool.offers.task, pool.offers.dimensions
    if isinstance(task, EmbedTask):
        if task.name != can:
            raise wrong_task(repr(pool.name), can, task.name)
        if (task.options.dimensions or 0) > width:
            raise InvalidRequest(f"dimensions must be at most {width}, which {pool.name!r} has")
    elif isinstance(task, GenerateTask) and can != "generate":
        raise wrong_task(repr(pool.name), can, "generate")


def check_files(call: Call, task: Prompted, pool: Pool) -> None:
    """Refuses a call that needs a projector or an adapter that the pool does not have now."""
    offers = pool.offers
    if task.images and not offers.projector:
        raise (no_projector_now if offers.has_had_projector else no_images)(pool.name)
    if isinstance(task, GenerateTask):
        digests = with_adapters(task.options, call, pool).lora or ()
        if digests and pool.workers:
            files = files_as_features(digests, offers.projector if task.images else "")
            if error := offers.explain_lack(pool.name, files):
                raise error


def with_adapters(options: GenerationOptions, call: Call, pool: Pool) -> GenerationOptions:
    """Returns the options with the call's adapters by digest, that of its model's name included."""
    offered, asked = pool.offers.adapters, options.lora
    if not offered and asked is None:
        return options
    if call.options.model in offered:
        if asked is not None:
            raise InvalidRequest(
                f"the model {call.options.model!r} is an adapter; leave lora out, or give "
                f"{pool.name!r} as the model"
            )
        asked = {call.options.model: 1.0}
    chosen = choose_adapters(asked, list(offered.values()))
    has_defaults = any(each.default_scale for each in offered.values())
    # Without adapters it can go to any worker, unless that would apply some of its own accord.
    return structs.replace(options, lora=chosen if chosen or has_defaults else None)


def prompt_settings(task: Prompted, is_chat: bool, pool: Pool) -> PromptSettings:
    """Returns what a tokenizer has to know beside the task's prompt."""
    if isinstance(task, EmbedTask):
        return PromptSettings(input_limit=pool.longest_context, truncate=task.options.truncate)
    options = task.options if isinstance(task, GenerateTask) and is_chat else None
    return PromptSettings(pool.template, pool.chat_format, options, pool.template_args, task.images)
