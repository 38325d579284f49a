"""Compiling grammars beside the decode loop, and keeping the recent ones."""

import json
import threading
import time
from collections import OrderedDict
from functools import cached_property

import llguidance

from tokenloom.models.tokenizer import Tokenizer
from tokenloom.protocol import limits
from tokenloom.protocol.errors import InvalidRequest, Overloaded
from tokenloom.worker.grammar.schema import with_fixed_spacing
from tokenloom.worker.grammar.structural_tag import to_lark
from tokenloom.worker.grammar.tokens import guidance_tokenizer

_COMPILING_AT_ONCE = 2
_STACK_BYTES = 256 << 20  # llguidance recurses along chains of rules; only touched pages count
_MAX_MESSAGE = 600


class Compilation:
    """One grammar's compilation, whose result a background thread fills in."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.deadline = time.monotonic() + limits.GRAMMAR_COMPILE_SECONDS
        self.result: llguidance.LLMatcher | str | None = None  # a string is the compiler's message

    def take_matcher(self) -> llguidance.LLMatcher | None:
        """Returns a matcher of the caller's own, or None while the grammar is still compiling.

        Raises `InvalidRequest` if it does not compile, or has run out of time.
        """
        result = self.result
        if isinstance(result, str):
            raise InvalidRequest(f"{self.kind} does not compile: {result}")
        if result is None and time.monotonic() > self.deadline:
            seconds = limits.GRAMMAR_COMPILE_SECONDS
            raise InvalidRequest(f"{self.kind} did not compile in {seconds:g} seconds; simplify it")
        return result.deep_copy() if result else None


class GrammarCompiler:
    """Compiles grammars on background threads, and caches the most recently used."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cache: OrderedDict[tuple[str, str], Compilation] = OrderedDict()
        self._turns = threading.Semaphore(_COMPILING_AT_ONCE)
        self._places = threading.Semaphore(limits.MAX_COMPILING_GRAMMARS)
        self.compiled = 0

    def compile(self, kind: str, source: str) -> Compilation:
        """Starts compiling a grammar, and returns its `Compilation` at once.

        Requests with the same grammar share one. Raises `Overloaded` if too many are waiting.
        """
        key = kind, source
        known = self._cache.get(key)
        if known and (known.result is not None or time.monotonic() < known.deadline):
            self._cache.move_to_end(key)
            return known
        if not self._places.acquire(blocking=False):
            raise Overloaded("too many grammars are waiting to compile; retry later")
        compilation = self._cache[key] = Compilation(kind)
        if len(self._cache) > limits.MAX_CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        self.compiled += 1
        usual_stack = threading.stack_size(_STACK_BYTES)
        threading.Thread(target=self._run, args=(compilation, source), daemon=True).start()
        threading.stack_size(usual_stack)
        return compilation

    def clear(self) -> None:
        """Forgets the cached grammars. Compilations under way carry on."""
        self._cache.clear()

    def _run(self, compilation: Compilation, source: str) -> None:
        try:
            with self._turns:
                if time.monotonic() < compilation.deadline:
                    compilation.result = self._build(compilation.kind, source)
        except RecursionError:
            compilation.result = "it is nested too deeply"
        except Exception as error:  # the GBNF reader raises plain Exception
            compilation.result = " ".join(str(error)[:_MAX_MESSAGE].split())
        finally:
            self._places.release()

    def _build(self, kind: str, source: str) -> llguidance.LLMatcher:
        quiet = llguidance.LLParserLimits(verbose_errors=False)
        grammar = self._translate(kind, source)
        matcher = llguidance.LLMatcher(self._guidance, grammar, log_level=0, limits=quiet)
        matcher.compute_logit_bias()  # the first mask is the dearest, and shows up bad grammars
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _translate(self, kind: str, source: str) -> str:
        if kind == "json_schema":
            schema = with_fixed_spacing(json.loads(source))
            return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
        if kind == "structural_tag":
            pieces, controls = self._tokenizer.pieces, self._tokenizer.control_ids
            spellings = {pieces[t].decode(errors="replace"): t for t in controls if pieces[t]}
            return llguidance.LLMatcher.grammar_from_lark(to_lark(source, spellings))
        return llguidance.grammar_from("regex" if kind == "regex" else "ebnf", source)

    @cached_property
    def _guidance(self) -> llguidance.LLTokenizer:
        return guidance_tokenizer(self._tokenizer)
