"""Google's, OpenAI's and Qwen's configs open with the shapes of their published tensors.

The files come from public copies. Gemma's lack their towers' sections.
"""

import json
from pathlib import Path

import pytest

from jspec.drafters.formats.assistant import assistant_config
from jspec.families import family_of, model_config

FOLDER = Path(__file__).parents[1] / "fixtures" / "configs"
# Layers, width, and for each kind of attention its window, query heads, KV heads and head size
SHAPES = {
    "gemma-4-E2B-it": (35, 1536, {(512, 8, 1, 256), (None, 8, 1, 512)}),
    "gemma-4-E4B-it": (42, 2560, {(512, 8, 2, 256), (None, 8, 2, 512)}),
    "gemma-4-12B": (48, 3840, {(1024, 16, 8, 256), (None, 16, 1, 512)}),
    "gemma-4-26B-A4B-it": (30, 2816, {(1024, 16, 8, 256), (None, 16, 2, 512)}),
    "gemma-4-31B-it": (60, 5376, {(1024, 32, 16, 256), (None, 32, 4, 512)}),
    "gpt-oss-20b": (24, 2880, {(128, 64, 8, 64), (None, 64, 8, 64)}),
    "Qwen3-VL-8B-Instruct": (36, 4096, {(None, 32, 8, 128)}),
    "Qwen3-VL-30B-A3B-Instruct": (48, 2048, {(None, 32, 4, 128)}),
    "Qwen3.5-4B": (32, 2560, {(None, 16, 4, 256)}),
}


def written(name):
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


@pytest.mark.parametrize("name", SHAPES)
def test_a_model_has_its_shapes(name):
    config = model_config(written(name))
    kinds = {(x.window, *x.heads) for x in config.attention_layers.values()}
    assert (config.num_layers, config.hidden_size, kinds) == SHAPES[name]
    if name.startswith("Qwen"):
        assert family_of(config.family).vision(written(name)) is not None


@pytest.mark.parametrize("name", ["gemma-4-E2B-it", "gemma-4-E4B-it", "gemma-4-26B-A4B-it"])
def test_an_assistant_fits_its_model(name):
    head = assistant_config(written(f"{name}-assistant"), model_config(written(name)), 0)
    assert (head.layer.num_layers, head.verifier_hidden_size) == (4, SHAPES[name][1])
