"""Turns chats, Alpaca records, Parquet, JSON arrays and compressed JSONL into JSONL that colotrain
reads without Python. colotrain does this by itself where the package is installed."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ._errors import DamagedError, InvalidError
from ._preparing._files import read_entries
from ._preparing._records import KEYS, Converter

__all__ = ["main", "run_job"]


def _convert(path: str, name: str, converter: Converter) -> Iterator[tuple[int, str, int]]:
    """Yields each record's number, its line of JSONL, and the bytes of the file read so far."""
    with open(path, "rb") as file:
        try:
            for number, place, record in read_entries(file, name, KEYS):
                try:
                    json.dumps(record, ensure_ascii=False, default=str).encode()
                    line = json.dumps(converter.convert(record), separators=(",", ":"))
                except UnicodeEncodeError:
                    raise DamagedError(f"{place}: a string has half of a surrogate pair") from None
                except (DamagedError, InvalidError) as error:
                    raise type(error)(f"{place}: {error}") from None
                yield number, line + "\n", file.tell()
        except (DamagedError, InvalidError) as error:
            raise type(error)(f"{name}: {error}") from None


def _run(work: Callable[[], None], codes: tuple[int, int, int]) -> None:
    """`codes` are to exit with, for bad data, a bad request and a failing system."""
    if "torch" not in sys.modules:  # transformers would spend seconds on importing it, for nothing
        sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    kinds = DamagedError, InvalidError, OSError
    try:
        work()
    except kinds as error:
        print("\n" + " ".join(str(error).split()), file=sys.stderr)
        sys.exit(next(c for kind, c in zip(kinds, codes, strict=True) if isinstance(error, kind)))


def _do_job(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text("utf-8", "surrogateescape"), strict=False)
    converter = Converter(str(folder / "tokenizer"), job["model"])
    total = sum(os.path.getsize(file["path"]) for file in job["files"])
    done = ticks = 0
    for file in job["files"]:
        with open(folder / file["output"], "w") as output:
            output.write(" ")  # a file without records is not an empty one
            written = 0
            for number, line, read in _convert(file["path"], file["name"], converter):
                output.write("\n" * (number - written - 1) + line)
                written = number
                due = job["ticks"] * (done + read) // total
                if due > ticks:
                    ticks += os.write(sys.stdout.fileno(), b"." * (due - ticks))
        done += os.path.getsize(file["path"])


def run_job(folder: str) -> None:
    """For colotrain, whose libshard/train/data/prepare.c describes the job."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    _run(lambda: _do_job(Path(folder)), (os.EX_DATAERR, os.EX_USAGE, os.EX_IOERR))


def _write_one_file(paths: list[str], model: str, output: Path) -> None:
    if os.path.lexists(output):
        raise InvalidError(f"{output} exists; name another output")
    converter = Converter(model, model)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}.") as scratch:
        draft = Path(scratch, output.name)
        with open(draft, "w") as lines:
            for path in paths:
                lines.writelines(line for _, line, _ in _convert(path, path, converter))
                draft.chmod(draft.stat().st_mode & (os.stat(path).st_mode | 0o700))
        draft.rename(output)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m coloshard.prepare", description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--model", required=True, help="the model's folder, or its name on the Hub")
    parser.add_argument("-o", "--output", required=True, type=Path, help="a new .jsonl file")
    options = parser.parse_args()
    _run(lambda: _write_one_file(options.files, options.model, options.output), (1, 2, 3))


if __name__ == "__main__":
    main()
