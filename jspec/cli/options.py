"""Options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from jspec import LLM, JspecError, SamplingParams
from jspec.api.llm import engine_of
from jspec.api.llm_engine import LLMEngine
from jspec.checkpoints.generation import SAMPLING as ADVISED
from jspec.errors import check_object
from jspec.families.known_models import SMOLLM2_135M
from jspec.loading.drafter_choice import KEYWORDS
from jspec.text.templates import ChatOptions


def _option(kind: Any, default: Any, meaning: str, *flags: str, **more: Any) -> tuple[Any, Any]:
    return Annotated[kind, Option(*flags, help=meaning, **more)], default


FILTERS = "Sampling; by default, as the model's generation_config.json says"
_filter = functools.partial(_option, rich_help_panel=FILTERS)
_length = functools.partial(_option, rich_help_panel="Length, stopping and bias")
SHARED = {
    "model": _option(str, SMOLLM2_135M.name, "Hub id or folder of the model."),
    "drafter": _option(
        str, "auto", "auto, bundled, mtp, ngram, self, none, or a drafter's hub id or folder."
    ),
    "num_draft_tokens": _option(str, "auto", "The length of a chain, or auto for adaptive trees."),
    "dtype": _option(str, "auto", "auto, bfloat16, float16 or float32."),
    "max_model_len": _option(int | None, None, "Limit on prompt plus output tokens."),
    "verification": _option(str, "auto", "The acceptance rule: auto, block, token or coupled."),
    "kernels": _option(str, "auto", "auto, xla, cpu, gpu or tpu."),
    "quantization": _option(str | None, None, "int8 or int4 quantizes the model as it loads."),
    "drafter_quantization": _option(str | None, None, "The same for the drafter."),
    "drafter_overrides": _option(
        str | None, None, "Corrections to a head's config; see jspec doctor.", metavar="JSON"
    ),
    "tensor_parallel_size": _option(int | None, None, "Shard the model over this many devices."),
    "revision": _option(str | None, None, "The model's branch, tag or commit on the hub."),
    "drafter_revision": _option(str | None, None, "The same for the drafter."),
    "enable_prefix_caching": _option(
        bool, True, "Reuse the cache of a prefix that was read before."
    ),
    "kv_cache_memory_bytes": _option(int | None, None, "The size of the cache on each device."),
    "mm_processor_kwargs": _option(
        str | None,
        None,
        """The image processor's settings: '{"max_pixels": 250000}'.""",
        metavar="JSON",
    ),
    "chat_template": _option(
        str | None, None, "A Jinja template to use for the model's, or its text.", metavar="FILE"
    ),
    "chat_template_kwargs": _option(
        str | None,
        None,
        """The template's variables: '{"enable_thinking": false}'.""",
        metavar="JSON",
    ),
    "temperature": _filter(float | None, None, "0 is greedy."),
    "top_k": _filter(int | None, None, "Keep this many tokens; 0 keeps all."),
    "top_p": _filter(float | None, None, "Keep this much probability."),
    "min_p": _filter(float | None, None, "Keep tokens this likely, relative to the best."),
    "repetition_penalty": _filter(float | None, None, "Above 1, discourages tokens seen so far."),
    "presence_penalty": _filter(float | None, None, "Taken from logits of tokens in the output."),
    "frequency_penalty": _filter(float | None, None, "The same, once for each occurrence."),
    "logit_bias": _length(
        list[str] | None, None, "Add to a logit; may be repeated.", metavar="ID=BIAS"
    ),
    "min_tokens": _length(int, 0, "The fewest tokens to generate."),
    "max_tokens": _length(int | None, 256, "The most tokens to generate."),
    "seed": _filter(int | None, None, "Makes sampling repeatable."),
    "stop": _length(list[str] | None, None, "End at this string; may be repeated."),
    "stop_token_ids": _length(
        list[int] | None, None, "End at this token; may be repeated.", "--stop-token-id"
    ),
    "ignore_eos": _length(bool, False, "Go on past end tokens.", "--ignore-eos"),
    "include_stop_str_in_output": _length(
        bool, False, "Keep what ended the text.", "--include-stop-str-in-output"
    ),
    "skip_special_tokens": _length(bool, True, "Leave special tokens out of the text."),
}
CACHE = ("enable_prefix_caching", "kv_cache_memory_bytes")
System = Annotated[str | None, Option(help="A system message.")]
Command = Callable[..., None]


def with_shared(
    without: Collection[str] = (), only: Collection[str] = SHARED, **defaults: Any
) -> Callable[[Command], Command]:
    """Add the loading and sampling options to a command, which reads them from its context."""

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command).parameters
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=defaults.get(name, usual),
                annotation=kind,
            )
            for name, (kind, usual) in SHARED.items()
            if name in only and name not in without
        ]

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            command(**{name: given[name] for name in declared})

        parameters = [*declared.values(), *added]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {x.name: x.annotation for x in parameters}
        return wrapper

    return decorate


def sampling(context: Context) -> dict[str, Any]:
    """Return the checked fields of `SamplingParams` that a command's options set."""
    names = {field.name for field in fields(SamplingParams)}
    given = {name: value for name, value in context.params.items() if name in names}
    given = {name: x for name, x in given.items() if x is not None or name not in ADVISED}
    if "prediction" in given:
        given["prediction"] = given["prediction"] and _read("--prediction", given["prediction"])
    bias = dict(map(_parse_bias, given.pop("logit_bias", None) or ()))
    schema, regex, choices = map(context.params.get, ("json_schema", "regex", "choice"))
    schema = _json("--json-schema", _text_or_file("--json-schema", schema), '{"type": "object"}')
    kinds = {"json": schema, "regex": regex, "choice": choices or None}
    if len(structured := {kind: x for kind, x in kinds.items() if x is not None}) > 1:
        raise JspecError("Give only one of --json-schema, --regex and --choice.")
    given |= {"logit_bias": bias or None, "structured_outputs": structured or None}
    SamplingParams(**given)  # before the model loads
    return given


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise JspecError(f"--logit-bias takes ID=BIAS, such as 42=-5, not {text!r}.") from None


def take_model(context: Context, named: str | None) -> None:
    """Take a model that is given as an argument, as vLLM's commands do."""
    if named is not None:
        if context.params["model"] not in (named, SHARED["model"][1]):
            raise JspecError("Give the model as an argument or with --model, not both.")
        context.params["model"] = named


def load(context: Context, slots: int = 1) -> LLMEngine:
    """Return the engine that a command's options describe."""
    given = {name: value for name, value in context.params.items() if value is not None}
    drafts = given.get("num_draft_tokens", "auto")
    words = ("dtype", "verification", "kernels", "quantization", "drafter_quantization")
    llm = LLM(
        given.get("model", SMOLLM2_135M.name),
        drafter=drafter_name(given.get("drafter", "auto")),
        num_draft_tokens=int(drafts) if drafts.removeprefix("-").isdecimal() else drafts.lower(),
        max_model_len=given.get("max_model_len"),
        max_num_seqs=slots,
        tensor_parallel_size=given.get("tensor_parallel_size"),
        drafter_overrides=overrides(given.get("drafter_overrides")),
        revision=given.get("revision"),
        mm_processor_kwargs=image_options(context),
        drafter_revision=given.get("drafter_revision"),
        **{name: given[name].lower() for name in words if name in given},
        **{name: given[name] for name in CACHE if name in given},
    )
    return engine_of(llm)


def overrides(text: str | None) -> Mapping[str, Any]:
    given = _json("--drafter-overrides", text, '{"rope_theta": 500000}')
    return check_object("--drafter-overrides", given)


def image_options(context: Context) -> Any:
    given = context.params.get("mm_processor_kwargs")
    return _json("--mm-processor-kwargs", given, '{"do_image_splitting": false}')


def drafter_name(text: str) -> str | None:
    return None if text.lower() == "none" else text.lower() if text.lower() in KEYWORDS else text


def chat_options(context: Context) -> ChatOptions:
    template, variables, tools = map(
        context.params.get, ("chat_template", "chat_template_kwargs", "tools")
    )
    return ChatOptions(
        _text_or_file("--chat-template", template),
        _json("--chat-template-kwargs", variables, '{"enable_thinking": false}'),
        _json("--tools", _text_or_file("--tools", tools), '[{"type": "function", ...}]'),
        context.params.get("continue_final_message", False),
        context.params.get("tool_choice", "auto"),
    )


def _text_or_file(flag: str, given: str | None) -> str | None:
    """Jinja and JSON both hold brackets, which a file's name is unlikely to."""
    if given is None or "{" in given or given.startswith("["):
        return given
    return _read(flag, given)


def _read(flag: str, given: str) -> str:
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise JspecError(f"Could not read {given} for {flag}: {cause}.") from None


def _json(flag: str, text: str | None, example: str) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JspecError(
            f"{flag} takes JSON, such as '{example}', not {text!r:.80} ({error})."
        ) from None
