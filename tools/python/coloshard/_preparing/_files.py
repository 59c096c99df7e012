"""The records in a file of training data: JSONL or a JSON array, compressed or not, or a table."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from .._errors import DamagedError

MAX_RECORD = 64 << 20  # characters
_BLOCK = 1 << 16
_ROWS_AT_A_TIME = 256
_BETWEEN_RECORDS = re.compile(r"\s*")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


class Entry(NamedTuple):
    number: int  # of its line, or of its place in an array or a table; from 1
    place: str  # for messages
    record: Any


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = [key for key, _ in pairs]
        repeated = next(key for key in members if keys.count(key) > 1)
        raise DamagedError(f"{json.dumps(repeated)} is given twice")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=lambda _: None)


def _check_encoding(text: str) -> None:
    if "\0" in text[:8]:
        raise DamagedError("the text is in UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`")
    if _STRAY_BYTE.search(text):
        raise DamagedError("invalid UTF-8; save the file as UTF-8")


def _lines(start: str, text: IO[str]) -> Iterator[Entry]:
    rest = iter(lambda: text.readline(MAX_RECORD + 1), "")
    head = io.StringIO(start + text.readline(MAX_RECORD + 1), newline="\n")
    for number, line in enumerate(itertools.chain(head, rest), 1):
        line = line.removeprefix("\ufeff")  # joining files with `cat` leaves these
        try:
            if len(line) > MAX_RECORD:
                raise DamagedError("more than 64 MiB in one line; each line must be one record")
            _check_encoding(line)
            if line.strip():
                yield Entry(number, f"line {number}", _DECODER.decode(line))
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            hint = "each line must be one whole record"
            raise DamagedError(f"line {number}: invalid JSON: {cause}; {hint}") from None
        except (DamagedError, ValueError, RecursionError) as error:
            raise DamagedError(f"line {number}: {error}") from None


class _Array:
    """Takes an array's items one by one, so that memory does not depend on how many there are."""

    def __init__(self, start: str, text: IO[str]) -> None:
        self._text, self._buffer, self._at, self._line = text, start, 0, 1

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        more = self._text.read(max(_BLOCK, len(rest))) if len(rest) < MAX_RECORD else ""
        if more:
            self._buffer, self._at = rest + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _peek(self) -> str:
        while True:
            space = _BETWEEN_RECORDS.match(self._buffer, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _take(self, wanted: str) -> bool:
        found = self._peek() == wanted
        self._at += found
        return found

    def _item(self) -> Any:
        while True:
            try:
                item, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                self._move_to(error.pos)
                raise DamagedError(f"invalid JSON: {error.msg.removesuffix(' at')}") from None
            _check_encoding(self._buffer[self._at : end])
            self._move_to(end)
            return item

    def __iter__(self) -> Iterator[Entry]:
        self._take("[")
        number = 0
        try:
            while not self._take("]"):
                number += 1
                if number > 1 and not self._take(","):
                    raise DamagedError("invalid JSON: a comma or the closing bracket is missing")
                self._peek()
                yield Entry(number, f"line {self._line}, record {number}", self._item())
            if self._peek():
                raise DamagedError("more text follows the array")
        except (DamagedError, ValueError, RecursionError) as error:
            raise DamagedError(f"line {self._line}, record {number}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """A table gives each row every key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _rows(file: IO[bytes], is_parquet: bool, keys: frozenset[str]) -> Iterator[Entry]:
    import datasets
    import pyarrow
    import pyarrow.parquet

    try:
        if is_parquet:
            table = pyarrow.parquet.ParquetFile(file)
            schema, batches = table.schema_arrow, table.iter_batches(_ROWS_AT_A_TIME)
        else:
            batches = pyarrow.ipc.open_stream(file)
            schema = batches.schema
        features = datasets.Features.from_arrow_schema(schema)
        wanted = datasets.Features({key: features[key] for key in features if key in keys})
        others = {key: True for key in features if key not in keys}  # for a message to list
        if not wanted:
            yield Entry(1, "row 1", others)
        rows = (row for batch in batches for row in batch.select(list(wanted)).to_pylist())
        for number, row in enumerate(rows, 1):
            record = _without_nulls(wanted.decode_example(row))
            yield Entry(number, f"row {number}", others | record)
    except (pyarrow.ArrowException, ValueError) as error:
        raise DamagedError(f"not a whole Parquet or Arrow file: {error}") from None


def read_entries(file: IO[bytes], name: str, keys: frozenset[str]) -> Iterator[Entry]:
    """Of a table, only the columns in `keys` are decoded. Messages leave out the file's name."""
    signature = file.read(8)
    file.seek(0)
    is_parquet = signature.startswith(b"PAR1") or name.lower().endswith(".parquet")
    try:
        if is_parquet or name.lower().endswith(".arrow"):
            yield from _rows(file, is_parquet, keys)
            return
        openers = (opener for mark, opener in _DECOMPRESSORS.items() if signature.startswith(mark))
        opener = next(openers, None)
        text = io.TextIOWrapper(opener(file) if opener else file, "utf-8-sig", "surrogateescape")
        start = text.read(_BLOCK)
        yield from _Array(start, text) if start.lstrip().startswith("[") else _lines(start, text)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DamagedError(f"cannot be read to its end: {error}") from None
