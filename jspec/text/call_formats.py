"""How each family of models writes reasoning and tool calls, for parsers and grammars alike."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Thinking(NamedTuple):
    opener: str
    closer: str
    gap: str = ""  # before the answer


class JsonCall(NamedTuple):
    """`{"name": NAME, KEY: ARGUMENTS}`"""

    key: str = "arguments"


class NamedJson(NamedTuple):
    """The tool's name, a marker, and the arguments in JSON. An id may follow the name."""

    marker: str
    id_marker: str = ""


class XmlCall(NamedTuple):
    """Strings are not quoted, so only a tool's schema tells their type. `{}` stands for a name."""

    function: str
    end_function: str
    parameter: str
    end_parameter: str = "</parameter>"
    pad: str = ""  # on each side of a value


class BareKeys(NamedTuple):
    """A prefix and the name, then JSON whose keys have no quotes, and whose strings no escapes."""

    prefix: str
    quote: str


Body = JsonCall | NamedJson | XmlCall | BareKeys


@dataclass(frozen=True)
class CallFormat:
    """A run of calls is the opener, `first`, bodies with `between` them, `last` and the closer."""

    signs: tuple[str, ...]  # that its chat templates all hold
    body: Body
    opener: str  # empty if a call is bare JSON, which must then be the whole answer
    first: str = ""
    between: str | None = None  # `None` if an answer holds one call at most
    last: str = ""
    closer: str = ""
    optional_opener: str = ""
    ends: tuple[str, ...] = ()  # tokens that end an answer, whatever the model's config says

    @property
    def fences(self) -> list[str]:
        return [x for x in (self.opener, self.optional_opener, self.closer) if x]

    @property
    def markers(self) -> list[str]:
        return [*self.fences, *self.body, *[CONSTRAIN] * (self is HARMONY)]

    def ending_in(self, text: str) -> int:
        """Return how much of the text's start ends a run of calls, or is an empty run."""
        opener, last, closer = (re.escape(x.strip()) for x in (self.opener, self.last, self.closer))
        empty = rf"(\s*{opener}\s*\[\s*])?" if opener else ""
        return len(text) - len(re.sub(rf"^{empty}\s*({last})?\s*({closer})?\s*", "", text))


# Harmony, the format of gpt-oss: an answer is messages, each with a header that names its channel.
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END_MESSAGE = "<|end|>"
NEXT_MESSAGE = "<|start|>assistant"
CONSTRAIN = "<|constrain|>"
RECIPIENT = " to=functions."
HARMONY_THINKING = Thinking(f"{CHANNEL}analysis{MESSAGE}", END_MESSAGE, NEXT_MESSAGE)
HARMONY = CallFormat(
    (CHANNEL, "<|call|>"),
    NamedJson(f"{CHANNEL}commentary json{MESSAGE}"),
    RECIPIENT,
    ends=("<|call|>", "<|return|>"),
)

THINK_TAGS = Thinking("<think>", "</think>", "\n\n")
THINKING = [
    HARMONY_THINKING,
    Thinking("<|channel>thought\n", "<channel|>"),  # Gemma 4
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    THINK_TAGS,
]

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
MISTRAL = "[TOOL_CALLS]"
_TAGS = (OPEN, "\n", f"\n{CLOSE}\n{OPEN}\n", "\n", CLOSE)
HERMES = CallFormat((OPEN, "arguments"), JsonCall(), *_TAGS)
# The later signs also occur in the templates of earlier formats.
FORMATS = {
    "SmolLM2": CallFormat((f"{OPEN}[",), JsonCall(), OPEN, "[", ", ", "]", CLOSE),
    "MiniMax-M2": CallFormat(
        ("<minimax:tool_call>",),
        XmlCall('<invoke name="{}">', "</invoke>", '<parameter name="{}">'),
        *("<minimax:tool_call>", "\n", "\n", "\n", "</minimax:tool_call>"),
    ),
    "Qwen3.5": CallFormat(
        (OPEN, "<parameter="),
        XmlCall("<function={}>", "</function>", "<parameter={}>", pad="\n"),
        *_TAGS,
    ),
    "Gemma 4": CallFormat(
        ("<|tool_call>",),
        BareKeys("call:", '<|"|>'),
        *("<|tool_call>", "", "<tool_call|><|tool_call>", "", "<tool_call|>"),
        ends=("<|tool_response>",),
    ),
    "gpt-oss": HARMONY,
    "Mistral 3": CallFormat(("[ARGS]",), NamedJson("[ARGS]", "[CALL_ID]"), MISTRAL, "", MISTRAL),
    "Mistral": CallFormat((MISTRAL,), JsonCall(), MISTRAL, "[", ", ", "]"),
    "Hermes": HERMES,
    "Llama 3": CallFormat(
        ("ipython", '"parameters"'), JsonCall("parameters"), "", optional_opener="<|python_tag|>"
    ),
}
