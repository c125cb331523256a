"""Reading prompts from text, JSON, JSONL, CSV and TSV files."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jspec.errors import JspecError, located
from jspec.text import tables
from jspec.text.conversations import Conversation, check_conversation
from jspec.text.records import is_conversation, is_record, read_record
from jspec.text.templates import ChatOptions

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# These would be misread as lines of text, or be refused as a wrong encoding.
OTHER_FORMATS = {
    f".{suffix}": name
    for name, suffixes in {
        "a spreadsheet": "xlsx xlsm xlsb xls ods numbers",
        "a Parquet file": "parquet pq",
        "an Arrow file": "arrow feather",
        "a compressed file": "gz bz2 xz zst zip tar tgz 7z",
        "a YAML file": "yaml yml",
        "a TOML file": "toml",
        "an XML or HTML file": "xml html htm",
        "a document": "pdf doc docx odt rtf ipynb",
        "a binary data file": "pkl pickle npy npz pt h5 avro orc db sqlite",
    }.items()
    for suffix in suffixes.split()
}
_SEPARATORS = re.compile(r"[\s,]*")


class FilePrompt(NamedTuple):
    where: str  # the file and line, for errors
    messages: Conversation
    options: Mapping[str, Any] = {}  # Its own fields of `ChatOptions`,
    settings: Mapping[str, Any] = {}  # its own fields of `SamplingParams`,
    columns: Mapping[str, Any] = {}  # and whatever else its record holds.
    raw: bool = False

    def chat_options(self, shared: ChatOptions) -> ChatOptions:
        merged = replace(shared, **self.options)
        variables = {**(shared.chat_template_kwargs or {}), **(merged.chat_template_kwargs or {})}
        return replace(merged, chat_template_kwargs=variables) if variables else merged


def read_prompts(path: Path, keep_answers: bool = False) -> list[FilePrompt]:
    """Return every prompt of a file. Drop trailing assistant messages, unless `keep_answers`."""
    if kind := OTHER_FORMATS.get(path.suffix.lower()):
        raise JspecError(
            f"{path} is {kind} ({path.suffix}), which jspec does not read; save the prompts as "
            "JSONL, JSON, CSV, TSV or text."
        )
    prompts = []
    for line, record in _records(path, _read_text(path)):
        with located(where := f"{path}, line {line}"):
            messages, options, settings, columns, raw = read_record(record)
            while messages and messages[-1]["role"] == "assistant" and not keep_answers:
                messages.pop()
            checked = _beside(path, check_conversation(messages))
            prompts.append(FilePrompt(where, checked, options, settings, columns, raw))
    if not prompts:
        raise JspecError(f"{path} holds no prompts.")
    return prompts


def _beside(path: Path, messages: Conversation) -> Conversation:
    """Take the images' paths as relative to the file that names them."""
    for parts in (x["content"] for x in messages if isinstance(x["content"], list)):
        for part in parts:
            if isinstance(part.get("image"), Path):
                part["image"] = path.parent / part["image"]
    return messages


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise JspecError(f"Could not read the prompts file {path}: {error.strerror}.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8")
        bad = text.find("\0")
        before = text[:bad] if bad >= 0 else None
    except UnicodeDecodeError as error:
        before = data[: error.start].decode("latin-1")
    if before is not None:
        line = before.count("\n") + 1
        raise JspecError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8.")
    # A concatenation of files can have a byte-order mark at the start of each part.
    return re.sub("^\ufeff", "", re.sub("\r\n?", "\n", text), flags=re.MULTILINE)


def _records(path: Path, text: str) -> Iterable[tuple[int, Any]]:
    """Return each record with the line that it starts on.

    A file holds JSON records if its suffix or its first line says so, or if all of it parses. Else
    it is a table if its suffix or a header with tabs says so. Else every line is a prompt.
    """
    suffix = path.suffix.lower()
    # Not `splitlines`, which also breaks at characters that JSON strings may hold.
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and suffix in JSON_SUFFIXES:
        return _json_records(path, text, lines)
    if re.match(r'\s*(\{\s*"|\[\s*[{"[])', text):
        first = _value(lines[0][1])
        if is_record(first) or is_conversation(first) or lines[0][1] in ("[", "{", "[{"):
            return _json_records(path, text, lines)
        if len(lines) > 1 or isinstance(first, list):
            with suppress(JspecError):
                return list(_json_records(path, text, lines))
    if suffix in tables.SEPARATORS or tables.has_tabbed_header(text):
        return tables.read_table(path, text)
    return lines


def _value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)


def _json_records(path: Path, text: str, lines: list[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    """A file is one JSON document, or else has one on every line."""
    if _value(text) is None and (
        path.suffix.lower() == ".jsonl" or _value(lines[0][1]) is not None
    ):
        yield from ((number, _parse(path, line, number)) for number, line in lines)
        return
    document = _parse(path, text, 1)
    if not isinstance(document, list) or is_conversation(document):
        yield lines[0][0], document
        return
    end = text.index("[") + 1
    line = 1 + text.count("\n", 0, end)
    for record in document:
        start = end + len(next(_SEPARATORS.finditer(text, end))[0])
        line += text.count("\n", end, start)
        yield line, record
        end = json.JSONDecoder().raw_decode(text, start)[1]
        line += text.count("\n", start, end)


def _parse(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise JspecError(f"{path}, line {line}: invalid JSON ({error.msg}).") from None
    except (ValueError, RecursionError):
        raise JspecError(f"{path}, line {first_line}: this JSON is too large or deep.") from None
