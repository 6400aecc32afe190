"""Records from JSONL, JSON and CSV files, as editors and spreadsheets save them."""

import ast
import codecs
import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from fastmm.data.layouts import PROMPT_KEYS, STRUCTURED_KEYS, normal_key
from fastmm.errors import RowError
from fastmm.notices import warn_once

Records = Iterator[tuple[int | None, Any]]  # each with the line that it starts on, where that is known

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines: a spreadsheet may put a title above the header
_BOMS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_records(path: Path) -> Records:
    """JSONL and CSV are streamed. A JSON file is read whole."""
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv, ".tsv": _csv}
    if path.suffix.lower() not in readers:
        raise RowError(f"{path} is of no known format. Use {', '.join(readers)} or .parquet.")
    with path.open(encoding=_encoding(path), newline="") as file:
        yield from readers[path.suffix.lower()](file, path)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
        for mark, encoding in _BOMS.items():
            if start.startswith(mark):
                return encoding
        file.seek(0)
        number = next((number for number, line in enumerate(file, 1) if not _decodes(line, "utf-8")), None)
        file.seek(0)
        if number is None:
            return "utf-8"
        if not all(_decodes(line, "cp1252") for line in file):
            raise RowError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.")
    warn_once(
        f"{path}, line {number} is not UTF-8, so the file is read as Windows-1252. If it is not, save it as UTF-8."
    )
    return "cp1252"


def _decodes(line: bytes, encoding: str) -> bool:
    try:
        line.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True


def _json(file: IO[str], path: Path) -> Records:
    """By content, since either ending is given to either format."""
    lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, 1) if line.strip("\ufeff\x1a \t\r\n"))
    first = list(islice(lines, 2))
    if not first:
        return
    if len(first) == 2 and re.fullmatch(r"\s*\{.*\}\s*", first[0][1]):
        for number, line in chain(first, lines):
            yield number, _parsed(line, path, number)
        return
    file.seek(0)
    whole = _parsed(file.read(), path, 1)
    if isinstance(whole, dict) and not any(normal_key(key) in PROMPT_KEYS for key in whole):
        lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) > 1:
            raise RowError(f"{path} holds several lists of rows, among {list(whole)}. Save the one to use by itself.")
        whole = lists[0] if lists else whole
    yield from ((None, record) for record in (whole if isinstance(whole, list) else [whole]))


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        raise RowError(f"{place} is not valid JSON ({error.msg}). Correct or remove it.") from None


def _csv(file: IO[str], path: Path) -> Records:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a data URI
    above, delimiter = _find_header(list(islice(file, _HEADER_WITHIN)), path)
    file.seek(0)
    reader = csv.reader(islice(file, above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    header, line = next(reader), above + 2
    names = [normal_key(name) for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise RowError(f"{path} has two columns of the same name, among {header}. Rename one.")
    try:
        for cells in reader:
            extra = [cell for name, cell in zip([*header, *[""] * len(cells)], cells, strict=False) if not name.strip()]
            if any(cell.strip() for cell in extra[not header[0].strip() :]):  # pandas leaves its index unnamed
                raise RowError(
                    f"{path}, line {line} has more cells than the header. Quote any cell with a '{delimiter}'."
                )
            if any(cell.strip() for cell in cells) and cells != header:
                if any(name.strip() for name in header[len(cells) :]):
                    raise RowError(f"{path}, line {line} has fewer cells than the header. Complete or remove it.")
                named = [(name, cell) for name, cell in zip(header, cells, strict=False) if name.strip()]
                yield line, {name: _cell(name, cell) for name, cell in named}
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise RowError(f"{path}, line {line} is not valid CSV ({error}). Check its quotation marks.") from None


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter."""
    for number, line in enumerate(lines):
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
        for mark, cells in splits.items():
            if any(normal_key(cell) in PROMPT_KEYS for cell in cells):
                return number, mark
    raise RowError(f"{path} has no header with a column for the prompt. Name one of them {' or '.join(PROMPT_KEYS)}.")


def _cell(name: str, text: str) -> Any:
    """Text, unless the column holds lists, which spreadsheets write as JSON and pandas as Python."""
    text = text.strip().replace("\r\n", "\n")
    if normal_key(name) in STRUCTURED_KEYS and text.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(text)
            except (ValueError, SyntaxError):
                continue
            if normal_key(name) not in PROMPT_KEYS or (
                isinstance(value, list) and value and isinstance(value[0], dict)
            ):
                return value
    return text or None
