"""Turning conversations and their images into model inputs."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jspec.checkpoints.hub import read_json
from jspec.decoding.visual import Picture
from jspec.errors import JspecError, PromptTooLong, check_object, first_line, located
from jspec.families.checkpoint import Checkpoint
from jspec.families.common.vision import ImageProcessor
from jspec.families.known_models import tool_template_for
from jspec.layers.vision import Tile
from jspec.text.answers import PLAIN_TEXT, AnswerForm
from jspec.text.conversations import Conversation, check_conversation, images_of, joined
from jspec.text.images import ImageSource, image_size, name_of, open_image
from jspec.text.prompt_files import FilePrompt
from jspec.text.templates import NO_OPTIONS, ChatOptions, Templates
from jspec.text.tokenizer import Tokenizer
from jspec.text.tokenizer_class import has_tokenizer, no_warnings

NO_IMAGES = "In jspec this model reads no images, only text; use a vision-language model."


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
    def __init__(self, checkpoint: Checkpoint, image_options: Mapping[str, Any] | None = None):
        self._file = checkpoint.file
        self._vision = checkpoint.vision
        self.lacks_tower = False  # Only the weights show that.
        self._mrope = bool(checkpoint.config.attention.rope.sections)
        self._image_options = check_object("mm_processor_kwargs", image_options)
        self._last_tiles: dict[bytes, Tile] = {}  # by digest: the unused ones of the last image
        folders = [source.folder for source in checkpoint.sources]
        folder = next(filter(has_tokenizer, folders), folders[-1])
        self.tokenizer = Tokenizer(folder)
        template = folders[0] / "chat_template.jinja"
        if folder != folders[0] and template.exists():  # An adapter may come with only a template.
            self.tokenizer.inner.chat_template = template.read_text(encoding="utf-8-sig")
        for_tools = tool_template_for(checkpoint.config, str(self.tokenizer.inner.chat_template))
        self._templates = Templates(self.tokenizer, for_tools)
        self.end_token_ids = checkpoint.end_token_ids
        end = self.tokenizer.end_token_id
        if end is not None and end < checkpoint.config.vocab_size:
            self.end_token_ids |= {end}
        self.limit: float = math.inf  # Text far over this many tokens is refused before tokenizing.
        if self._image_options:
            _ = self._processor  # Check them before the weights load.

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
        if images and self._vision and self.lacks_tower:
            raise JspecError("This model's files hold no vision tower, so it reads no images.")
        if images and self._vision is None:
            raise JspecError(NO_IMAGES)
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
        raw = raw or prompt.raw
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
        of_images = 0
        for source in images:
            with _fitting(source):
                of_images += self._processor.count(*image_size(source))
        check_room(len(ids) - len(images) + of_images, self.limit, of_images)
        waiting = iter(images)
        expanded: list[int] = []
        pictures = []
        for token in ids:
            if token != placeholder:
                expanded.append(token)
                continue
            # Preprocess the image now, to find a bad one before anything runs. The patches are
            # large, so they are dropped here and recomputed when the prompt is scheduled.
            source = next(waiting)
            spelled, tiles = self._process(source)
            start = len(expanded)
            expanded += spelled
            for digest, (_, rows, columns) in tiles:
                start = expanded.index(placeholder, start)
                later = partial(self._tile_again, source, digest)
                pictures.append(Picture(start, rows, columns, later, digest, self._mrope))
                start = pictures[-1].end
        return Encoded(expanded, tuple(pictures))

    def _tile_again(self, source: ImageSource, digest: bytes) -> Tile:
        tiles = self._last_tiles
        if digest not in tiles:
            tiles = self._last_tiles = dict(self._process(source)[1])
        if digest not in tiles:  # The prefix cache would key its pages by the old image's digest.
            raise JspecError(f"{name_of(source)} changed while its request was waiting.")
        return tiles.pop(digest)

    def _process(self, source: ImageSource) -> tuple[list[int], list[tuple[bytes, Tile]]]:
        """Return the ids that stand for an image, and its tiles with their digests."""
        with _fitting(source):
            ids, tiles = self._processor.process(open_image(source))
        digested = []
        for patches, rows, columns in tiles:
            patches = np.ascontiguousarray(patches, np.float32)
            digest = hashlib.sha256(f"{rows} {columns} ".encode())
            digest.update(patches.data)
            digested.append((digest.digest(), Tile(patches, rows, columns)))
        return ids, digested

    @cached_property
    def _processor(self) -> ImageProcessor:
        if self._vision is None:
            raise JspecError(f"mm_processor_kwargs is for images. {NO_IMAGES}")
        path = self._file("processor_config.json")
        settings = read_json(path).get("image_processor") if path.exists() else None
        if settings is None:
            settings = read_json(path := self._file("preprocessor_config.json"))
        encode = partial(self.tokenizer.encode, special_tokens=False)
        try:
            with no_warnings(), located("mm_processor_kwargs"):
                return self._vision.processor(settings, self._image_options, encode)
        except JspecError:
            raise
        except Exception as error:
            raise JspecError(f"Could not read {path}: {first_line(error)}") from error


@contextmanager
def _fitting(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise JspecError(f"{name_of(source)} does not fit the model: {error}.") from None
