"""Reading records from CSV and TSV, as spreadsheets save them."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jspec.errors import JspecError, located
from jspec.text.records import KEYS, KNOWN_KEYS, NAMED_KEYS, parsed

# The separators to try for each suffix, the usual one first. Spreadsheets write semicolons in
# locales whose decimal mark is a comma.
SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;", ".tab": "\t"}
JSON_COLUMNS = ("messages", "turns", "conversations", "conversation", "history", "images")
OTHER_PROMPT_COLUMNS = ("prompts", "user_prompt", "questions", "query", "text")
MAX_TITLE_ROWS = 10

Rows = list[tuple[int, list[str]]]  # each with the line that it starts on


def has_tabbed_header(text: str) -> bool:
    """Excel saves tab-separated text under the suffix `.txt`."""
    cells = [cell.strip('" ') for cell in text.lstrip("\n").partition("\n")[0].split("\t")]
    names = all(re.fullmatch(r"[\w-]*( [\w-]+)?", cell) for cell in cells)
    return len(cells) > 1 and names and _is_header(cells)


def read_table(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each record with the line that it starts on."""
    separators = SEPARATORS.get(path.suffix.lower(), "\t")
    if hint := re.match(r'"?sep=(.)"?$', text, re.IGNORECASE | re.MULTILINE):  # for Excel
        separators = hint[1]
        text = text[hint.end() :]
    failures = []
    for separator in separators:
        rows: Rows = []
        try:
            rows.extend(_rows(path, text, separator))
            if (start := _find_header(rows)) is not None:
                return iter(_under_header(path, rows, start))
        except JspecError as error:
            failures += [error] * (_find_header(rows) is not None)
    if failures:
        raise failures[0]
    # With no header, only a single column is unambiguous.
    rows = list(_rows(path, text, separators[0]))
    if any(len(cells) > 1 for _, cells in rows) or _has_columns(path, text, separators[1:]):
        raise JspecError(
            f"{path} has several columns, so its header must name one of them {NAMED_KEYS}. For "
            "one prompt a line, name the file .txt."
        )
    if rows:
        warnings.warn(
            f"{path} has no header that jspec knows, so its first row is a prompt too.",
            stacklevel=2,
        )
    return ((line, cells[0]) for line, cells in rows)


def _has_columns(path: Path, text: str, separators: str) -> bool:
    """Return whether one of `separators` splits every row, and so is not just punctuation."""
    for separator in separators:
        with suppress(JspecError):
            if min((len(cells) for _, cells in _rows(path, text, separator)), default=0) > 1:
                return True
    return False


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, without the empty cells at their ends."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.rstrip(" ") if cell.strip() else "" for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise JspecError(
            f"{path}, line {line}: a quoted cell does not end as it should ({error}); inside "
            "one, write each quote twice."
        ) from None


def _keys(header: list[str]) -> list[str]:
    keys = [re.sub("[ -]", "_", cell.strip().lower()) for cell in header]
    if set(keys).isdisjoint(KEYS):
        return ["prompt" if key in OTHER_PROMPT_COLUMNS else key for key in keys]
    return keys


def _is_header(cells: list[str]) -> bool:
    return not set(_keys(cells)).isdisjoint(KEYS)


def _find_header(rows: Rows) -> int | None:
    return next((i for i, row in enumerate(rows[: MAX_TITLE_ROWS + 1]) if _is_header(row[1])), None)


def _under_header(path: Path, rows: Rows, start: int) -> list[tuple[int, Any]]:
    first, header = rows[start]
    # Other columns are copied to the results, under their own names.
    keys = [x if x in KNOWN_KEYS else cell for x, cell in zip(_keys(header), header, strict=True)]
    if twice := [key for key in keys if key in KNOWN_KEYS and keys.count(key) > 1]:
        raise JspecError(f"{path}, line {first}: two columns are named {twice[0]}.")
    keys = [f"{x}.{seen}" if (seen := keys[:i].count(x)) else x for i, x in enumerate(keys)]
    records = []
    for line, cells in rows[start + 1 :]:
        with located(f"{path}, line {line}"):
            if len(cells) > len(keys):
                raise JspecError(
                    f"this row has {len(cells)} cells, but the header names {len(keys)}; put "
                    "quotes around a cell that holds the separator."
                )
            fields = dict.fromkeys(keys, "") | dict(zip(keys, cells, strict=False))
            lists = (key for key in JSON_COLUMNS if fields.get(key, "").startswith("["))
            fields |= {key: parsed(key, fields[key]) for key in lists}
        if cells != header:  # A concatenation of files repeats the header.
            records.append((line, fields))
    if start:
        warnings.warn(
            f"{path}: the header is on line {first}; skipping what is above.", stacklevel=2
        )
    return records
