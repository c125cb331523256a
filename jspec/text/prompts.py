"""Turning conversations and their images into model inputs."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jspec.checkpoints.hub import read_json
from jspec.checkpoints.verifier import Checkpoint
from jspec.decoding.visual import Picture
from jspec.errors import JspecError, PromptTooLong, first_line, located
from jspec.text.answers import PLAIN_TEXT, AnswerForm
from jspec.text.conversations import Conversation, check_conversation, images_of, joined
from jspec.text.images import ImageSource, image_size, name_of, open_image
from jspec.text.prompt_files import FilePrompt
from jspec.text.templates import NO_OPTIONS, SMOLLM2_TOOLS, ChatOptions, Templates
from jspec.text.tokenizer import Tokenizer
from jspec.text.tokenizer_class import has_tokenizer, no_warnings

SMOLLM2_WIDEST = 2048


@dataclass(frozen=True)
class Encoded:
    """Token ids, with a run of placeholders for each image."""

    ids: list[int]
    pictures: tuple[Picture, ...] = ()
    form: AnswerForm = PLAIN_TEXT


def check_room(tokens: int, limit: float, of_images: int = 0, new_tokens: int = 0) -> None:
    if tokens + new_tokens > limit:
        advice = f"scale down its images, which take {of_images}" if of_images else "shorten it"
        raise PromptTooLong(
            f"The prompt has {tokens} tokens, which leaves no room in a context of {limit}; "
            f"{advice}."
        )


class PromptReader:
    def __init__(self, checkpoint: Checkpoint):
        self._file = checkpoint.file
        self._vision = checkpoint.vision
        folders = [source.folder for source in checkpoint.sources]
        folder = next(filter(has_tokenizer, folders), folders[-1])
        self.tokenizer = Tokenizer(folder)
        template = folders[0] / "chat_template.jinja"
        if folder != folders[0] and template.exists():  # An adapter may come with only a template.
            self.tokenizer.inner.chat_template = template.read_text(encoding="utf-8-sig")
        # Of the SmolLM2 models, which share a template, only the 1.7B was trained to call tools.
        smollm2 = "named SmolLM" in str(self.tokenizer.inner.chat_template)
        calls_tools = smollm2 and checkpoint.config.hidden_size == SMOLLM2_WIDEST
        self._templates = Templates(self.tokenizer, SMOLLM2_TOOLS if calls_tools else None)
        self.end_token_ids, own = checkpoint.end_token_ids, self.tokenizer.end_token_id
        if own is not None and own < checkpoint.config.vocab_size:
            self.end_token_ids |= {own}
        self.limit: float = math.inf  # Text far over this many tokens is refused before tokenizing.

    def text(self, text: str) -> Encoded:
        return Encoded(self.tokenizer.encode(text, self.limit) if text else [])

    def chat(
        self,
        messages: Conversation,
        options: ChatOptions = NO_OPTIONS,
        check: Callable[[AnswerForm], object] = lambda _: None,
    ) -> Encoded:
        """`check` may refuse the request before its images are decoded, which is costly."""
        checked = check_conversation(messages)
        images = images_of(checked)
        if images and self._vision is None:
            raise JspecError("In jspec this model reads no images, only text; use Qwen2.5-VL.")
        ids, form = self._templates.encode(checked, options, self.limit)
        if not images:
            return Encoded(ids, form=form)
        check(form)
        return replace(self._with_pictures(ids, images), form=form)

    def from_file(
        self, prompt: FilePrompt, options: ChatOptions = NO_OPTIONS, raw: bool = False
    ) -> Encoded:
        """With `raw`, or for a model with no chat template, the messages are plain text."""
        images = images_of(prompt.messages)
        with located(prompt.where):
            options = prompt.chat_options(options)
            if raw and (images or options != NO_OPTIONS):
                raise JspecError("Images and tools go through the chat template; leave out --raw.")
            if images or (self._templates.apply_to(options) and not raw):
                return self.chat(prompt.messages, options)
            return self.text("\n\n".join(joined(dict(x))["content"] for x in prompt.messages))

    def _with_pictures(self, ids: list[int], images: list[ImageSource]) -> Encoded:
        assert self._vision is not None
        placeholder = self._vision.image_token_id
        if ids.count(placeholder) != len(images) or ids[-1] == placeholder:
            raise JspecError(
                f"The prompt has {len(images)} image(s), but the chat template gave "
                f"{ids.count(placeholder)} placeholder(s) before its end."
            )
        # A small file can hold a huge image, so the tokens are counted before any is decoded.
        of_images = sum(math.prod(self._grid(x, *image_size(x))) for x in images)
        check_room(len(ids) - len(images) + of_images, self.limit, of_images)
        waiting: Iterator[ImageSource] = iter(images)
        expanded: list[int] = []
        pictures = []
        for token in ids:
            if token == placeholder:
                # Preprocess the image now, to find a bad one before anything runs. The patches are
                # large, so they are dropped here and recomputed when the prompt is scheduled.
                source = next(waiting)
                _, rows, columns, digest = self._patches(source)
                later = partial(self._patches_again, source, digest)
                pictures.append(Picture(len(expanded), rows, columns, later, digest))
                expanded += [token] * (rows * columns - 1)
            expanded.append(token)
        return Encoded(expanded, tuple(pictures))

    def _patches_again(self, source: ImageSource, digest: bytes) -> np.ndarray:
        patches, _, _, now = self._patches(source)
        if now != digest:  # The prefix cache would key its pages by the old image's digest.
            raise JspecError(f"{name_of(source)} changed while its request was waiting.")
        return patches

    def _patches(self, source: ImageSource) -> tuple[np.ndarray, int, int, bytes]:
        """Return an image's patches, its rows and columns of tokens, and a digest of them all."""
        image = open_image(source)
        rows, columns = self._grid(source, *image.size)
        # The processor would resize in the same way, after several copies at full size.
        side = self._processor.patch_size * self._processor.merge_size
        image = image.resize((columns * side, rows * side), self._processor.resample)
        result = self._processor(image, do_resize=False, return_tensors="np")
        patches = np.ascontiguousarray(result["pixel_values"], np.float32)
        digest = hashlib.sha256(f"{rows} {columns} ".encode())
        digest.update(patches.data)
        return patches, rows, columns, digest.digest()

    def _grid(self, source: ImageSource, width: int, height: int) -> tuple[int, int]:
        """Return the rows and columns of tokens that an image of this size takes."""
        processor = self._processor
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side = processor.patch_size * processor.merge_size
        try:
            if processor.do_resize:
                areas = (processor.size["shortest_edge"], processor.size["longest_edge"])
                height, width = smart_resize(height, width, side, *areas)
            if height % side or width % side:
                raise ValueError(f"its sides must be multiples of {side}")
        except ValueError as error:
            raise JspecError(f"{name_of(source)} does not fit the model: {error}.") from None
        return height // side, width // side

    @cached_property
    def _processor(self) -> Any:
        assert self._vision is not None
        path = self._file("processor_config.json")
        settings = read_json(path).get("image_processor") if path.exists() else None
        if settings is None:
            settings = read_json(path := self._file("preprocessor_config.json"))
        with no_warnings():
            from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as pil

            try:
                processor = pil.Qwen2VLImageProcessorPil.from_dict(settings)
            except Exception as error:
                raise JspecError(f"Could not read {path}: {first_line(error)}") from error
        sizes = (processor.temporal_patch_size, processor.patch_size, processor.merge_size)
        if sizes != (*self._vision.patch_shape[1:3], self._vision.merge):
            raise JspecError(f"The patch sizes in {path} are not those of the model's config.")
        return processor
