"""A tiny Qwen2.5-VL that transformers writes, and transformers' own reading of a chat for it."""

import copy

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests import tiny

START, PAD, STOP = 258, 259, 260
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}<v><i></v>{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a{% endif %}"
)
# A token is 8 pixels wide, and a window 3 tokens.
PATCHES = {"patch_size": 4, "temporal_patch_size": 2}
PROCESSOR = PATCHES | {"merge_size": 2, "min_pixels": 16 * 16, "max_pixels": 96 * 96}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 1]}
CONFIG = {
    "model_type": "qwen2_5_vl",
    "text_config": {"model_type": "qwen2_5_vl_text", "rope_parameters": ROPE},
    "vision_config": PATCHES
    | {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    | {"window_size": 24, "fullatt_block_indexes": [1], "out_hidden_size": tiny.HIDDEN},
    "vision_start_token_id": START,
    "image_token_id": PAD,
    "vision_end_token_id": STOP,
    "video_token_id": 261,
}


def qwen3(model_type, **text):
    rope = ROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"num_position_embeddings": 25, "out_hidden_size": tiny.HIDDEN}
    own = {"model_type": f"{model_type}_text", "head_dim": 16, "rope_parameters": rope}
    return CONFIG | {
        "model_type": model_type,
        "text_config": own | text,
        "vision_config": PATCHES | vision | {"deepstack_visual_indexes": [0, 2]},
    }


def new_model(noise=0.2, keys=CONFIG):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    keys = copy.deepcopy(keys)
    keys["text_config"] = tiny.llama_config(**keys["text_config"])
    torch.manual_seed(0)
    config = AutoConfig.for_model(**keys)
    model = AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():
        weight.data += noise * torch.randn_like(weight)
    return model


def save(model, folder):
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<v>", "<i>", "</v>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.write_json(folder / "chat_template.json", {"chat_template": TEMPLATE})
    tiny.write_json(folder / "preprocessor_config.json", PROCESSOR)
    return folder


def noise(width, height, mode="RGB"):
    values = np.random.default_rng(width).integers(256, size=(height, width, 4), dtype=np.uint8)
    return Image.fromarray(values).convert(mode)


def chat(*parts):
    """Return a user's turn. A part is text, a part already, or an image."""
    content = [
        {"type": "text", "text": x}
        if isinstance(x, str)
        else x
        if isinstance(x, dict)
        else {"type": "image", "image": x}
        for x in parts
    ]
    return [{"role": "user", "content": content}]


def on_white(source):
    """transformers drops alpha, where a viewer blends."""
    image = source if isinstance(source, Image.Image) else Image.open(source)
    if image.mode != "RGBA":
        return image
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def transformers_inputs(folder, *parts):
    """Its processor class needs torchvision for video, so the placeholders are repeated here."""
    import torch
    from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessorPil
    from transformers.image_utils import load_image

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, chat_template=TEMPLATE)
    text = tokenizer.apply_chat_template(chat(*parts), tokenize=False, add_generation_prompt=True)
    images = [x for x in parts if not isinstance(x, str)]
    inputs, pieces = {}, text.split("<i>")
    if images:
        loaded = [load_image(on_white(x)) for x in images]
        inputs = dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(loaded, return_tensors="pt"))
        runs = ["<i>" * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]
        text = "".join(piece + run for piece, run in zip(pieces, [*runs, ""], strict=True))
    ids = torch.tensor([tokenizer.encode(text)])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == PAD).int()}
