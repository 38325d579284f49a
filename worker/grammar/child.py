"""A process that translates large grammars and tries them out, so that it can be killed.

It answers with the translation in a tuple of one, or with a string that says what was wrong.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

from tokenloom.protocol.codec import Decoder, encode
from tokenloom.runtime.helpers import serve_parent
from tokenloom.worker.grammar.translation import STACK_BYTES, explain, translate

_decode = Decoder[tuple[str, str, dict[str, int]]](tuple[str, str, dict[str, int]])


def _try_out(payload: bytes) -> bytes:
    try:
        grammar = translate(*_decode(payload))
    except Exception as error:  # the GBNF reader raises plain Exception
        return encode(explain(error))
    # This is most of a compilation. Its verdict is left to the worker, which has the vocabulary.
    LLMatcher.validate_grammar(grammar)
    return encode((grammar,))


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    _deep = ThreadPoolExecutor(1)
    serve_parent(lambda payload: _deep.submit(_try_out, payload).result())
