"""The file that --chat-template names."""

from pathlib import Path

from tokenloom.protocol.errors import StartupError
from tokenloom.protocol.limits import MAX_TEMPLATE_LENGTH


def read_template(path: Path) -> str:
    """Returns a chat template's source, or raises `StartupError` if the file does not hold one."""
    from jinja2 import TemplateSyntaxError  # only now, because a worker would keep it

    from tokenloom.models.jinja import compile_template

    try:
        with path.open(encoding="utf-8-sig") as file:
            source = file.read(MAX_TEMPLATE_LENGTH + 1)
        if len(source) > MAX_TEMPLATE_LENGTH:
            raise ValueError(f"it is over {MAX_TEMPLATE_LENGTH:,} characters")
        if "messages" not in source:
            raise ValueError("it never uses `messages`")
        compile_template(source)
    except OSError as error:
        raise StartupError(f"cannot read the chat template {path}: {error.strerror}") from None
    except TemplateSyntaxError as error:
        raise StartupError(f"line {error.lineno} of the chat template {path}: {error}") from None
    except ValueError as error:
        raise StartupError(f"{path} is not a Jinja chat template in UTF-8: {error}") from None
    return source
