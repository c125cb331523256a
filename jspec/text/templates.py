"""The options of a chat template, and the text that it makes of a conversation."""

import inspect
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from jspec.errors import JspecError, check_flag, check_object, first_line
from jspec.text import tool_calls
from jspec.text.answers import AnswerForm
from jspec.text.call_formats import FORMATS, THINK_TAGS, Thinking
from jspec.text.conversations import Messages, joined
from jspec.text.dialects import dialect_of
from jspec.text.literal import ChatEncoder
from jspec.text.rendering import Rendering
from jspec.text.tokenizer import Tokenizer, check_unicode
from jspec.text.tool_calls import ToolChoice, Tools

EFFORT = "reasoning_effort"
SWITCH = "enable_thinking"
RESERVED = ("messages", "conversations")  # besides the arguments of `apply_chat_template`


@dataclass(frozen=True)
class ChatOptions:
    """The options of transformers' `apply_chat_template`, with the same meanings."""

    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tools: Tools | None = None
    continue_final_message: bool = False
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    thinks_unasked: ClassVar = True

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template, str | None):
            raise JspecError(f"chat_template must be Jinja text, not {self.chat_template!r}.")
        variables = check_object("chat_template_kwargs", self.chat_template_kwargs)
        if not all(isinstance(name, str) for name in variables):
            raise JspecError("Each key of chat_template_kwargs must be a string.")
        if self.tools is not None and not (
            isinstance(self.tools, list | tuple)
            and all(isinstance(tool, dict) or callable(tool) for tool in self.tools)
        ):
            raise JspecError("tools must be a list of JSON schemas or of functions.")
        if len(self.tools or ()) > tool_calls.MOST_TOOLS:
            raise JspecError(f"tools may hold {tool_calls.MOST_TOOLS} at most.")
        check_flag("continue_final_message", self.continue_final_message)
        check_flag("parallel_tool_calls", self.parallel_tool_calls)
        if tool_calls.read_choice(self.tool_choice).mode == "required" and not self.tools:
            raise JspecError("tool_choice asks for a call, but no tools are given.")


class WithoutReasoning(ChatOptions):
    """Reasoning is off unless a variable asks for it, whatever the template's default."""

    thinks_unasked = False


NO_OPTIONS = ChatOptions()


class Templates:
    """A model's chat templates."""

    def __init__(self, tokenizer: Tokenizer, for_tools: Path | None = None):
        """`for_tools` is a template to use where the model's own would drop tools or calls."""
        self._tokenizer = tokenizer.inner
        self._check_length = tokenizer.check_length
        self._encoder = ChatEncoder(tokenizer)
        self._for_tools = for_tools
        self._warned = False
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, *RESERVED} - {"documents"}

    def apply_to(self, options: ChatOptions) -> bool:
        """Return whether there is a template, or an option that would need one."""
        return bool(self._tokenizer.chat_template) or options != NO_OPTIONS

    def encode(
        self, messages: Messages, options: ChatOptions, limit: float
    ) -> tuple[list[int], AnswerForm]:
        """Render a validated conversation, up to the point where generation starts, as ids."""
        offered = options.tools if options.tool_choice != "none" else None
        tools = tool_calls.as_schemas(offered) if offered else None
        template = self._choose(messages, options.chat_template, tools)
        given = dict(options.chat_template_kwargs or {})
        self._check_variables(given, template)
        if EFFORT in given or not options.thinks_unasked:  # Most templates have only a switch.
            given = {SWITCH: given.get(EFFORT, "none") != "none"} | given
        variables = self._tokenizer.special_tokens_map | given
        dialect = dialect_of(template)
        messages = dialect.fitted(messages)
        tools = dialect.fitted_tools(tools)
        rendering = Rendering(template, messages, tools, options.continue_final_message, variables)
        try:
            rendering, text = rendering.fitted(partial(self._check_length, limit=limit))
            masked = self._encoder.masked(rendering, check_unicode(text))
        except JspecError:
            raise
        except Exception as error:
            raise JspecError(f"The chat template refused this: {first_line(error)}") from error
        calls = None
        if tools:
            if dialect.calls is None:
                raise JspecError(
                    "tools cannot be used, since jspec does not know this chat template's format "
                    f"for calls. It knows those of {', '.join(FORMATS)}."
                )
            choice = (options.tool_choice, options.parallel_tool_calls)
            calls = tool_calls.calls_for(dialect.calls, tools, *choice)
        form = AnswerForm(
            _reasoning(rendering, text, dialect.thinking),
            calls,
            continues=options.continue_final_message,
            thinking=dialect.thinking or THINK_TAGS,
            ends=dialect.calls.ends if dialect.calls else (),
        )
        return self._encoder.encode(masked, limit), form

    def _choose(self, messages: Messages, given: str | None, tools: Tools | None) -> str:
        calling = tools or any("tool_calls" in x or x["role"] == "tool" for x in messages)
        if given is None and self._for_tools and calling:
            return self._for_tools.read_text(encoding="utf-8")
        if given is None and not self._tokenizer.chat_template:
            raise JspecError(
                "This model has no chat template; give a chat_template, or use generate() or --raw."
            )
        try:
            template = self._tokenizer.get_chat_template(given, tools)
        except ValueError as error:  # The model has several templates, and none is the default.
            raise JspecError(first_line(error)) from None
        if not re.search(r"\{[{%]", template):
            raise JspecError(
                "chat_template must be Jinja text, or the name of one of the model's templates, "
                f"not {template!r:.80}."
            )
        return template

    def _check_variables(self, given: Mapping[str, Any], template: str) -> None:
        if taken := sorted(self._reserved & given.keys()):
            raise JspecError(
                f"chat_template_kwargs cannot set {taken[0]}, which jspec sets itself."
            )
        # Not an error, since clients send `enable_thinking` to every model.
        used = template + EFFORT * (SWITCH in template)
        if (unused := [name for name in given if name not in used]) and not self._warned:
            self._warned = True
            warnings.warn(
                f"The chat template does not use {unused[0]!r:.80}, so that key of "
                "chat_template_kwargs has no effect.",
                stacklevel=2,
            )


def _reasoning(rendering: Rendering, text: str, thinking: Thinking | None) -> Any:
    """Return `AnswerForm.reasoning`. A template may open the reasoning itself, or close it."""
    if thinking is None:
        return "none"
    opener = thinking.opener.rstrip()
    if rendering.continue_final_message:
        begun = str(joined(rendering.messages[-1])["content"]).rpartition(thinking.closer)[2]
        return "begun" if opener in begun else "none"
    ending = text.rstrip()
    closed = ending.endswith(thinking.closer)
    return "begun" if ending.endswith(opener) else "none" if closed else "optional"
