"""Options that several commands share."""

from typing import Annotated

from typer import Option

from jspec import LLM

SAMPLING = "Sampling"

Model = Annotated[str, Option(help="Hub id or folder of the model.")]
Dtype = Annotated[str, Option(help="auto, bfloat16 or float32.")]
Drafter = Annotated[
    str, Option(help="auto, bundled, ngram, none, or the hub id or folder of an EAGLE-3 head.")
]
NumDraftTokens = Annotated[str, Option(help="Tokens proposed in each round, or auto.")]
MaxModelLen = Annotated[int | None, Option(help="Limit on prompt plus output tokens.")]
Kernels = Annotated[str, Option(help="auto, xla, gpu or tpu.")]

Temperature = Annotated[float, Option(help="0 is greedy.", rich_help_panel=SAMPLING)]
TopK = Annotated[int, Option(help="Keep this many tokens; 0 keeps all.", rich_help_panel=SAMPLING)]
TopP = Annotated[float, Option(help="Keep this much probability.", rich_help_panel=SAMPLING)]
MinP = Annotated[
    float, Option(help="Keep tokens this likely, relative to the best.", rich_help_panel=SAMPLING)
]
MaxTokens = Annotated[int, Option(help="The most tokens to generate.", rich_help_panel=SAMPLING)]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.", rich_help_panel=SAMPLING)]
Stop = Annotated[
    list[str] | None, Option(help="End at this string; may be repeated.", rich_help_panel=SAMPLING)
]
StopTokenIds = Annotated[
    list[int] | None,
    Option("--stop-token-id", help="End at this token; may be repeated.", rich_help_panel=SAMPLING),
]
IgnoreEos = Annotated[
    bool, Option("--ignore-eos", help="Go on past end tokens.", rich_help_panel=SAMPLING)
]


def load(
    model: str,
    drafter: str,
    num_draft_tokens: str,
    dtype: str,
    max_model_len: int | None,
    kernels: str,
) -> LLM:
    """Return an `LLM` that runs one prompt at a time."""
    keyword = drafter.lower()
    is_count = num_draft_tokens.removeprefix("-").isdecimal()
    keywords = {"none": None, "auto": "auto", "bundled": "bundled", "ngram": "ngram"}
    return LLM(
        model,
        drafter=keywords.get(keyword, drafter),
        num_draft_tokens=int(num_draft_tokens) if is_count else num_draft_tokens.lower(),
        dtype=dtype.lower(),
        max_model_len=max_model_len,
        max_num_seqs=1,
        kernels=kernels.lower(),
    )
