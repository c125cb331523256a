"""From a request's structured output, tools and reasoning to one grammar for llguidance."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from jspec.errors import JspecError, located, needs_extra
from jspec.text import call_formats as formats
from jspec.text.answers import AnswerForm
from jspec.text.argument_rules import ANY_TEXT, BareKeyRules, XmlRules, quoted
from jspec.text.call_formats import BareKeys, Body, JsonCall, NamedJson, XmlCall
from jspec.text.guide import Guide
from jspec.text.schemas import OVERLAP, for_llguidance, json_options
from jspec.text.structured import check_schema
from jspec.text.tokenizer import Tokenizer
from jspec.text.tool_calls import Calls

KEPT = 64  # grammars that are known to be sound
MARKER = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+])")  # what may be a token of its own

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
        if not (structured or (calls and calls.need_a_grammar)):
            return None
        if structured and calls and calls.required:
            raise JspecError(
                'tool_choice requires a call, which leaves no text to structure; use "auto".'
            )
        parts: Parts = {}
        rules = [f"start: {self._reasoning(form)} answer", f"TEXT: {ANY_TEXT}"]
        rules.append(self._until("thought", form.thinking.closer))
        if structured:
            parts["structured_outputs"] = self._structured(structured) | {"name": "own"}
        if form.harmony:
            rules += self._harmony_rules(calls, bool(structured), parts)
        elif calls:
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
            value = f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, value))}"
        return {"lark_grammar": value}

    def _reasoning(self, form: AnswerForm) -> str:
        """The grammar itself holds the reasoning, so it takes over at any token of a round."""
        opener, _, gap = form.thinking
        ending = f"thought {self._literal(gap)}"
        return {"none": "", "begun": ending}.get(
            form.reasoning, f"({self._literal(opener)} {ending})?"
        )

    def _arguments(self, calls: Calls, parts: Parts) -> dict[str, str]:
        """Add a grammar for each tool's arguments, and return their names by the tools'."""
        body = calls.format.body
        names = {}
        for index, (name, parameters, strict) in enumerate(calls.tools):
            where = f"the parameters of {name!r:.80} in tools"
            schema = check_schema(f"The schema for {where}", parameters)
            schema = schema if strict or calls.required else {}
            if schema.get("type", "object") != "object":
                raise JspecError(f'The schema for {where} must have the type "object".')
            with located(f"The grammar for {where} is refused"):
                grammar = self._arguments_in(body, {"type": "object"} | schema)
            parts[where] = grammar | {"name": f"tool{index}"}
            names[name] = f"@tool{index}"
        return names

    def _arguments_in(self, body: Body, schema: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(body, XmlCall | BareKeys):
            return _json_grammar(schema)
        kind: Any = XmlRules if isinstance(body, XmlCall) else BareKeyRules
        try:
            rules = kind(for_llguidance(schema), self._library, self._literal)
            return {"lark_grammar": rules.arguments(body)}
        except (TypeError, AttributeError, RecursionError):
            raise JspecError(
                "a keyword has a value of the wrong type, or it is too deep."
            ) from None

    def _call(self, body: Body, name: str, arguments: str) -> str:
        match body:
            case JsonCall(key):
                start = f'{{"name": {quoted(name)}, "{key}": '
                return f'{quoted(start)} {arguments} "}}"'
            case NamedJson(marker, id_marker):
                of_id = f"({self._literal(id_marker)} /[A-Za-z0-9]{{9}}/)?" if id_marker else ""
                return f"{quoted(name)} {of_id} {self._literal(marker)} {arguments}"
            case XmlCall():
                return f"{quoted(body.function.replace('{}', name) + chr(10))} {arguments}"
            case BareKeys(prefix):
                return f"{quoted(prefix + name)} {arguments}"

    def _harmony_rules(self, calls: Calls | None, structured: bool, parts: Parts) -> list[str]:
        """The recipient of a call may stand before its channel or after it."""
        channel, message = map(self._literal, (formats.CHANNEL, formats.MESSAGE))
        as_json = f'(" " ({self._literal(formats.CONSTRAIN)})? "json")? {message}'
        answers = []
        for name, arguments in self._arguments(calls, parts).items() if calls else ():
            to = quoted(formats.RECIPIENT + name)
            header = f'({to} {channel} "commentary" | {channel} "commentary" {to})'
            answers.append(f"{header} {as_json} {arguments}")
        if structured:
            answers.append(f'{channel} "final" {as_json} @own')
        elif not (calls and calls.required):
            answers.append(f'{channel} "final" {message} TEXT')
        return [f"answer: {' | '.join(answers)}"]

    def _call_rules(self, calls: Calls, structured: bool, parts: Parts) -> list[str]:
        written = calls.format
        each = [self._call(written.body, *x) for x in self._arguments(calls, parts).items()]
        more = ""
        if written.between and not calls.single:
            more = f"({self._literal(written.between)} call)*"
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
        token = self._tokenizer.id_of(text)
        special = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if special else None

    def _literal(self, text: str) -> str:
        return " ".join(self._special(x) or quoted(x) for x in MARKER.split(text) if x)

    def _until(self, name: str, marker: str) -> str:
        """Return rules for any text up to and with the first marker, as a token or spelled out."""
        token = self._special(marker)
        rule = f"{name}: {name}_spelled" + (f" | TEXT {token}" if token else "")
        return f"{rule}\n{name}_spelled[lazy]: TEXT {quoted(marker)}"


def _joined(*parts: dict[str, Any]) -> str:
    return json.dumps({"grammars": parts})


def _json_grammar(schema: dict[str, Any]) -> dict[str, Any]:
    return {"json_schema": json_options(schema)}
