"""A tiny Llama that says fixed things, so that a client's whole conversation can be checked.

Its layers do nothing, and each token has one likeliest successor. The template's last character
chooses a phrase, each phrase is one token, and after any other token the answer ends.
"""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import pre_tokenizers

from oracles import checkpoints

GREETING = "Hello there."
REPORT = "It rains in Oslo."
THOUGHT = "Let me see."
ARGUMENTS = {"city": "Oslo", "zip_code": "007", "days": 2}
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
# How the model writes a call of `weather`, and how its template writes a call of `f`
FORMATS = {
    "json": (
        json.dumps({"name": "weather", "arguments": ARGUMENTS}),
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}',
    ),
    "xml": (
        f"<function=weather>\n{XML}</function>",
        "<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>",
    ),
}
TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{% set f = call.function %}<tool_call>\nCALL\n</tool_call>"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>a{# </think> #}"
    "{{ '^' if messages[-1].role == 'tool' else '~' if tools else '|' if enable_thinking else '`'"
    " }}{% endif %}"
)


def write_scripted(folder: Path, call_format: str) -> Path:
    call, in_template = FORMATS[call_format]
    chains = {
        "`": ["Hello", " there."],
        "|": ["<think>\nLet me", " see.\n</think>\n\n", "Hello"],
        "^": ["It rains", " in Oslo."],
        "~": [f"<tool_call>\n{call}\n</tool_call>"],
    }
    checkpoints.write_model(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text("utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    successors: dict[int, int] = {}
    for start, phrases in chains.items():
        pieces = [as_bytes.pre_tokenize_str(x)[0][0] for x in (start, *phrases)]
        ids = [vocab.setdefault(piece, len(vocab)) for piece in pieces]
        successors |= dict(pairwise(ids))
    checkpoints.write_json(path, tokenizer)
    template = TEMPLATE.replace("CALL", in_template)
    checkpoints.write_json(folder / "tokenizer_config.json", {"chat_template": template})

    tensors = {name: 0 * x for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"] += 1
    tensors["model.embed_tokens.weight"][:, 0] = 1
    tensors["lm_head.weight"][checkpoints.END] = 10
    tensors["lm_head.weight"][vocab["{"]] = 0.1  # Under a grammar, it does not think.
    tensors["lm_head.weight"][vocab["h"]] = -0.1
    for channel, (token, successor) in enumerate(successors.items(), 1):
        tensors["model.embed_tokens.weight"][token] = np.arange(checkpoints.HIDDEN) == channel
        tensors["lm_head.weight"][successor, channel] = 20
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
