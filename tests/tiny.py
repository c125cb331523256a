"""The tiny checkpoints of `scripts/oracles`, and the tests' ways of changing them."""

import json

from oracles.checkpoints import (  # noqa: F401
    END,
    HEAD_DIM,
    HIDDEN,
    INNER,
    KV_HEADS,
    LAYERS,
    TEMPLATE,
    VOCAB,
    llama_config,
    write_dspark,
    write_eagle1,
    write_head,
    write_json,
    write_model,
    write_tokenizer,
)
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": {"type": "object"}}}]
UNKNOWN_CALLS = (  # a template whose calls are in no format that jspec reads
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if enable_thinking is false %}Be quick.{% endif %}"
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a{% endif %}"
)
EACH = "{% for key, x in f.arguments.items() %}"
CALLS = {  # how each family's template writes a call of the function `f`
    "qwen": """<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ own }}}\n</tool_call>""",
    "smollm2": """<tool_call>[{"name": "{{ f.name }}", "arguments": {{ own }}}]</tool_call>""",
    "mistral": """[TOOL_CALLS][{"name": "{{ f.name }}", "arguments": {{ own }}}]""",
    "llama": """{"name": "{{ f.name }}", "parameters": {{ own }}}</s><s>ipython""",
    "qwen3.5": "<tool_call>\n<function={{ f.name }}>\n"
    + EACH
    + "<parameter={{ key }}>\n{{ x }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
}


def calling_template(family):
    return (
        "{% for tool in tools or () %}{{ (tool.function or tool).name }};{% endfor %}"
        "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}{% for call in m.tool_calls %}"
        "{% set f = call.function %}{% set own = f.arguments | tojson %}"
        f"{CALLS[family]}{{% endfor %}}</s>{{% endfor %}}<s>a"
    )


TOOL_TEMPLATE = UNKNOWN_CALLS.replace(
    "{{ call.function.name }}{{ call.function.arguments | tojson }}",
    "{% set f = call.function %}{% set own = f.arguments | tojson %}" + CALLS["qwen"],
)


def edit_config(folder, name="config.json", **changes):
    write_json(folder / name, json.loads((folder / name).read_text()) | changes)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_tokens(folder, special=(), ordinary=()):
    """Give the tokenizer more tokens, in the padding of the model's vocabulary."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(ordinary))
    tokenizer.save(str(folder / "tokenizer.json"))
    return {text: tokenizer.token_to_id(text) for text in (*special, *ordinary)}


def write_letters(folder, letters):
    """Replace the tokenizer with one that has only these letters, and then an end token."""
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_config(folder, eos_token_id=len(letters))
