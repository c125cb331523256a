"""From a request's structured output, tools and reasoning to one grammar for llguidance."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from jspec.errors import JspecError, located, needs_extra
from jspec.text.answers import END_THINK, THINK, AnswerForm
from jspec.text.guide import Guide
from jspec.text.schemas import OVERLAP, for_llguidance
from jspec.text.structured import check_schema
from jspec.text.tokenizer import Tokenizer
from jspec.text.tool_calls import UNKNOWN_FORMAT, Calls

KEPT = 64  # grammars that are known to be sound
# With one way to space it, JSON's punctuation and keys are forced text, and cannot run on for ever.
SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
NO_SHORTCUTS = {"lenient": False, "coerce_one_of": False}  # They would let invalid output through.
ANY_TEXT = "/(?s:.*)/"

Parts = dict[str, dict[str, Any]]  # grammars in llguidance's form, by their name in an error


class Grammars:
    """Compiles grammars for one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]):
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._compiled = functools.lru_cache(KEPT)(self._compile)

    def prepare(self) -> bool:
        """Index the vocabulary now. Return whether this model can take a grammar at all."""
        try:
            return self._vocabulary is not None
        except JspecError:
            return False

    def guides(
        self, structured: Mapping[str, Any] | None, form: AnswerForm, salt: str | None = None
    ) -> Callable[[], Guide] | None:
        """Return what makes a guide for each completion, or `None` if nothing is constrained."""
        calls = form.calls
        if structured and form.unknown_calls:
            raise JspecError(f"structured_outputs would forbid every call, since {UNKNOWN_FORMAT}.")
        if not (structured or (calls and (calls.required or any(x.strict for x in calls.tools)))):
            return None
        if structured and calls and calls.required:
            raise JspecError(
                'tool_choice requires a call, which leaves no text to structure; use "auto".'
            )
        parts: Parts = {}
        rules = [f"start: {self._reasoning(form)} answer", f"TEXT: {ANY_TEXT}"]
        rules.append(self._until("thought", END_THINK))
        if structured:
            parts["structured_outputs"] = self._structured(structured) | {"name": "own"}
        if calls:
            rules += self._call_rules(calls, bool(structured), parts)
        else:
            rules.append("answer: @own")
        if calls or form.reasoning != "none":
            parts = {"tools": {"name": "whole", "lark_grammar": "\n".join(rules)}} | parts
        grammar = self._compiled(json.dumps(parts), salt)
        # Copies of a matcher share its lexer, so one request's failure would spread to the others.
        return lambda: Guide(self._matcher(grammar), self._end_tokens)

    @functools.cached_property
    def _library(self) -> Any:
        with needs_extra("structured", "A structured output or a required tool call"):
            import llguidance.hf
        return llguidance

    @functools.cached_property
    def _vocabulary(self) -> Any:
        if not self._end_tokens:
            raise JspecError("A grammar needs an end token, and this model names none.")
        inner = self._tokenizer.inner
        ends = sorted(self._end_tokens)
        try:
            return self._library.hf.from_tokenizer(inner, max(self._vocab_size, len(inner)), ends)
        except ValueError as error:
            raise JspecError(f"llguidance cannot read this model's tokenizer: {error}") from None

    def _compile(self, text: str, salt: str | None) -> str:
        """Return a sound grammar, or raise. `salt` keeps one client from timing another's."""
        parts: Parts = json.loads(text)
        for name, part in parts.items():
            if "json_schema" in part:
                with located(f"The grammar for {name} is refused"):
                    for_llguidance(part["json_schema"])
        if not (problem := self._problem(*parts.values())):
            return _joined(*parts.values())
        alone = ((name, self._problem(x)) for name, x in parts.items() if x["name"] != "whole")
        name, problem = next((x for x in alone if x[1]), ("the request", problem))
        if "rollback" in problem:
            problem = "stop=, suffix= and max_tokens= are not supported; use lazy."
        elif "coerce_one_of" in problem:
            problem = OVERLAP
        raise JspecError(f"The grammar for {name} is refused: {problem:.400}")

    def _problem(self, *parts: dict[str, Any]) -> str:
        """A matcher must be able to start, and to take a draft back."""
        first = (matcher := self._matcher(_joined(*parts))).compute_logit_bias()
        others = (i for i, bias in enumerate(first) if bias and i not in self._end_tokens)
        if not matcher.is_error() and (token := next(others, None)) is not None:
            matcher.consume_token(token)
            matcher.rollback(1)
        return " ".join(matcher.get_error().split())

    def _matcher(self, grammar: str) -> Any:
        limits = self._library.LLParserLimits(verbose_errors=False)
        return self._library.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)

    def _structured(self, structured: Mapping[str, Any]) -> dict[str, Any]:
        ((kind, value),) = structured.items()
        if kind in ("json", "json_object"):
            return _json_grammar(value if kind == "json" else {"type": "object"})
        if kind == "regex":
            value = f"start: /{self._library.regex_to_lark(value, 'dw')}/"
        elif kind == "choice":
            value = f"start: CHOICE\nCHOICE: {' | '.join(map(_quoted, value))}"
        return {"lark_grammar": value}

    def _reasoning(self, form: AnswerForm) -> str:
        """The grammar itself holds the reasoning, so it takes over at any token of a round."""
        ending = r'thought "\n\n"'
        return {"none": "", "begun": ending}.get(
            form.reasoning, f"({self._literal(THINK)} {ending})?"
        )

    def _call_rules(self, calls: Calls, structured: bool, parts: Parts) -> list[str]:
        written = calls.format
        each = []
        for index, (name, parameters, strict) in enumerate(calls.tools):
            where = f"the parameters of {name!r:.80} in tools"
            schema = check_schema(f"The schema for {where}", parameters)
            schema = schema if strict or calls.required else {}
            if schema.get("type", "object") != "object":
                raise JspecError(f'The schema for {where} must have the type "object".')
            parts[where] = _json_grammar({"type": "object"} | schema) | {"name": f"tool{index}"}
            start = f'{{"name": {_quoted(name)}, "{written.key}": '
            each.append(f'{_quoted(start)} @tool{index} "}}"')
        more = ""
        if written.between and not calls.single:
            more = f"({self._literal(*written.between)} call)*"
        run = f"{self._literal(written.first)} call {more} {self._literal(written.last)}"
        rules = [f"call: {' | '.join(each)}", f"calls: {run} {self._literal(written.closer)}"]
        answer = f"{self._literal(written.opener)} calls"
        if written.optional_opener:
            answer = f"{self._literal(written.optional_opener)}? {answer}"
        if structured:
            answer += " | @own"
        elif not calls.required and written.opener:
            rules.append(self._until("before_calls", written.opener))
            answer = "TEXT | before_calls calls"
        elif not calls.required:
            answer += r" | /[^{\s](?s:.*)/"
        return [*rules, f"answer: {answer}"]

    def _special(self, text: str) -> str | None:
        """Return the name of the special token for a marker. No text in a grammar matches those."""
        token = self._tokenizer.inner.added_tokens_encoder.get(text)
        special = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if special else None

    def _literal(self, *texts: str) -> str:
        return " ".join(self._special(text) or _quoted(text) for text in texts if text)

    def _until(self, name: str, marker: str) -> str:
        """Return rules for any text up to and with the first marker, as a token or spelled out."""
        token = self._special(marker)
        rule = f"{name}: {name}_spelled" + (f" | TEXT {token}" if token else "")
        return f"{rule}\n{name}_spelled[lazy]: TEXT {_quoted(marker)}"


def _joined(*parts: dict[str, Any]) -> str:
    return json.dumps({"grammars": parts})


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_grammar(schema: dict[str, Any]) -> dict[str, Any]:
    given = schema.get("x-guidance", {})
    options = SPACING | given | NO_SHORTCUTS if isinstance(given, dict) else given
    return {"json_schema": schema | {"x-guidance": options}}
