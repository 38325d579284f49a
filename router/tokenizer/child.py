"""A tokenizer process. The first message on its pipe is the source.

Each later one is a prompt with the chat template. It answers with the packed token ids in a tuple
of one, or with a string that says what was wrong.
"""

import sys
from multiprocessing.connection import Connection

from tokenloom.models.load_tokenizer import load_tokenizer
from tokenloom.models.tokenizer import TokenizerSource
from tokenloom.protocol.client_wire import ChatPrompt, TextPrompt
from tokenloom.protocol.codec import Decoder, encode
from tokenloom.protocol.errors import TokenloomError
from tokenloom.router.tokenizer.encoder import PromptEncoder
from tokenloom.runtime.children import exit_with_parent
from tokenloom.runtime.prefix_tree import pack

_decode_source = Decoder[TokenizerSource](TokenizerSource)
_Job = tuple[TextPrompt | ChatPrompt, str | None]
_decode_job = Decoder[_Job](_Job)


def _serve(pipe: Connection) -> None:
    source = _decode_source(pipe.recv_bytes())
    try:
        tokenizer = load_tokenizer(source)
    except Exception as error:  # `tokenizers` raises plain Exception
        pipe.send_bytes(encode(str(error)))
        return
    encoder = PromptEncoder(tokenizer)
    pipe.send_bytes(encode(tokenizer.vocabulary()))
    while True:
        try:
            reply: tuple[bytes] | str = (pack(encoder.encode(*_decode_job(pipe.recv_bytes()))),)
        except TokenloomError as error:
            reply = str(error)
        except RecursionError:
            reply = "the messages are nested too deeply"
        pipe.send_bytes(encode(reply))


if __name__ == "__main__":
    exit_with_parent()
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()
