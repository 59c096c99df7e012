"""What every benchmark has around its measurements: options, a scratch folder, and verdicts."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def option_parser(description: str | None) -> argparse.ArgumentParser:
    build = os.environ.get("COLOSHARD_BUILD", Path(__file__).resolve().parents[2] / "build")
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--build", type=Path, default=build, help="the build folder (default: %(default)s)")
    add("--dir", type=Path, help="a folder on the disk to use (default: the build folder)")
    return parser


def prepare_python_ranks(options: argparse.Namespace) -> None:
    """Ranks that are started from now on use this checkout's package and build, on one thread."""
    package = Path(__file__).resolve().parents[2] / "tools/python"
    os.environ.update(PYTHONPATH=str(package), OMP_NUM_THREADS="1")
    os.environ["COLOSHARD_LIBRARY"] = str(options.build.resolve() / "lib/libcoloshard.so")


def program(options: argparse.Namespace, name: str) -> Path:
    path: Path = options.build.resolve() / "bin" / name
    if not path.is_file():
        sys.exit(f"{path} is missing; build it with tools/demo, or pass --build")
    return path


def check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        sys.exit(
            f"{folder} has {free / 1e9:.1f} GB free and this needs {needed / 1e9:.1f} GB; "
            "choose another --dir or a smaller model"
        )


def judge(label: str, value: float, limit: float, unit: str, at_least: bool = False) -> bool:
    met = value >= limit if at_least else value <= limit
    target = f"{'at least' if at_least else 'at most'} {limit:g}"
    print(f"{label:<42}{value:8.2f} {unit:<4} target {target:<14} {'met' if met else 'MISSED'}")
    return met


def run(benchmark: Callable[[argparse.Namespace, Path], bool], options: argparse.Namespace) -> int:
    """Calls the benchmark with a scratch folder. The exit code is 1 if it missed a target."""
    folder = (options.dir or options.build).resolve()
    if not folder.is_dir():
        sys.exit(f"{folder} is not a folder")
    for stop in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))  # unwinds, to clean up
    try:
        with tempfile.TemporaryDirectory(prefix="coloshard-bench-", dir=folder) as scratch:
            return 0 if benchmark(options, Path(scratch)) else 1
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
