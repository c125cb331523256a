"""The options of a chat template, and the text that it makes of a conversation."""

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jspec.errors import JspecError, check_flag, check_object, first_line
from jspec.text.rendering import Messages, Rendering

Tools = Sequence[Any]  # JSON schemas, or functions with type hints and a docstring
RESERVED = ("messages", "conversations")  # besides the arguments of `apply_chat_template`


@dataclass(frozen=True)
class ChatOptions:
    """The options of transformers' `apply_chat_template`, with the same meanings."""

    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    tools: Tools | None = None
    continue_final_message: bool = False
    trusted: bool = True  # False if the template came from a client of the server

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
        check_flag("continue_final_message", self.continue_final_message)


NO_OPTIONS = ChatOptions()


class Templates:
    """A model's chat templates. `tokenizer` is transformers' object."""

    def __init__(self, tokenizer: Any):
        self._tokenizer, self._warned = tokenizer, False
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, *RESERVED} - {"documents"}

    def apply_to(self, options: ChatOptions) -> bool:
        """Return whether there is a template, or an option that would need one."""
        return bool(self._tokenizer.chat_template) or options != NO_OPTIONS

    def render(self, messages: Messages, options: ChatOptions) -> str:
        """Render a validated conversation, up to the point where generation starts."""
        template, given = self._choose(options), dict(options.chat_template_kwargs or {})
        self._check_variables(given, template)
        rendering = Rendering(
            template,
            messages,
            list(options.tools) if options.tools else None,
            options.continue_final_message,
            self._tokenizer.special_tokens_map | given,
        )
        try:
            return rendering.text() if options.trusted else rendering.text_within_limits()
        except Exception as error:
            raise JspecError(f"The chat template refused this: {first_line(error)}") from error

    def _choose(self, options: ChatOptions) -> str:
        if options.chat_template is None and not self._tokenizer.chat_template:
            raise JspecError(
                "This model has no chat template; give a chat_template, or use generate() or --raw."
            )
        try:
            template = self._tokenizer.get_chat_template(
                options.chat_template, options.tools or None
            )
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
        if (unused := [name for name in given if name not in template]) and not self._warned:
            self._warned = True
            warnings.warn(
                f"The chat template does not use {unused[0]!r:.80}, so that key of "
                "chat_template_kwargs has no effect.",
                stacklevel=2,
            )
