"""What would draft faster than n-grams, for a model that has no bundled head."""

import re

from jspec.engine.drafter_choice import BUNDLED_MODEL, BUNDLED_SHAPE, fits_bundled_head
from jspec.models.config import DecoderConfig

# A pattern in a model's name -> its head, as the EAGLE repository lists them
PUBLISHED_HEADS = {
    r"llama-3\.1-8b-instruct": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
    r"llama-3\.3-70b-instruct": "yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",
    r"llama-3-8b-instruct": "yuhuili/EAGLE-LLaMA3-Instruct-8B",
    r"llama-3-70b-instruct": "yuhuili/EAGLE-LLaMA3-Instruct-70B",
    r"deepseek-r1-distill-llama-8b": "yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B",
    r"qwen3-30b-a3b": "AngelSlim/Qwen3-a3B_eagle3",
    r"qwen3-235b-a22b": "lmsys/Qwen3-235B-A22B-EAGLE3",
    **{f"llama-2-{n}b-chat": f"yuhuili/EAGLE-llama2-chat-{n}B" for n in (7, 13, 70)},
    **{f"qwen2-{n}b-instruct": f"yuhuili/EAGLE-Qwen2-{n}B-Instruct" for n in (7, 72)},
    **{f"qwen3-{n}b": f"AngelSlim/Qwen3-{n}B_eagle3" for n in (1.7, 4, 8, 14, 32)},
}
OTHER_WEIGHTS = "-(base|instruct|thinking)"  # After a listed name, these mark another model.
# (model_type, vocabulary) -> the smallest model with that tokenizer, its width and its depth
SIBLINGS = {
    ("llama", 49152): (BUNDLED_MODEL, *BUNDLED_SHAPE[:2]),
    ("llama", 128256): ("meta-llama/Llama-3.2-1B-Instruct", 2048, 16),
    **{("qwen2", n): ("Qwen/Qwen2.5-0.5B-Instruct", 896, 24) for n in (151936, 152064)},
    **{(x, 151936): ("Qwen/Qwen3-0.6B", 1024, 28) for x in ("qwen3", "qwen3_moe")},
}
SMALLER_BY = 5  # A model a third of the size, in the same type, hardly speeds another up.


def faster_drafter(name: str, config: DecoderConfig) -> str:
    """Return one line for the user. `name` is the model's hub id or folder."""
    heads = (
        head
        for key, head in PUBLISHED_HEADS.items()
        if config.family.partition("_")[0] in key
        and re.search(f"{key}(?!{OTHER_WEIGHTS})", name.lower())
    )
    sibling, width, depth = SIBLINGS.get((config.family, config.vocab_size), ("", 0, 0))
    other = ""
    if fits_bundled_head(config):
        other = 'drafter="bundled", if this is a fine-tune of SmolLM2-135M-Instruct, or '
    elif head := next(heads, None):
        other = f'the published head drafter="{head}", or '
    elif sibling and config.hidden_size**2 * config.num_layers >= SMALLER_BY * width**2 * depth:
        other = f'the smaller model drafter="{sibling}", or '
    return (
        "Drafting with n-grams, which help only where text repeats; for more speed, try "
        f"{other}a head from `jspec train`."
    )
