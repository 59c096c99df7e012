#!/usr/bin/env python3
"""Measures `coloshard convert` on one transposed fp16 tensor of 2 GB beside a plain one, in the
default memory budget. Every time includes reaching the disk.

A torch.save file has the tensor as strides over the file, and a Keras file as a kernel, which is
read through a view. Needs 9 GB of free space. Exits 1 if a target is missed or a value is wrong.
"""

import argparse
import shutil
import sys
from pathlib import Path
from statistics import median

import h5py
import torch
from safetensors import safe_open

import frame
import measure
from frame import judge, positive
from measure import Command, Usage

ELEMENTS = 2**30
MAX_RATIO = 2
MAX_PEAK_MIB = 160
CASES = {
    "square": ("torch", 32768),
    "tall": ("torch", 131072),
    "wide": ("torch", 8192),
    "keras": ("keras", 32768),
}


def parse_options() -> argparse.Namespace:
    parser = frame.option_parser(__doc__)
    add = parser.add_argument
    add("--cases", choices=CASES, nargs="+", default=list(CASES), help="default: all")
    add("--runs", type=positive, default=5, help="of each, in turn (default: %(default)s)")
    add("--cold", action="store_true", help="evict the source from the page cache before each run")
    return parser.parse_args()


def save(folder: Path, form: str, stored: torch.Tensor, is_transposed: bool) -> Path:
    folder.mkdir()
    if form == "torch":
        torch.save({"w": stored.t() if is_transposed else stored}, folder / "in.pt")
        return folder / "in.pt"
    with h5py.File(folder / "in.h5", "w") as file:
        file.attrs["keras_version"] = "2.15.0"
        file[f"top/tf_model/w/{'kernel' if is_transposed else 'weight'}:0"] = stored.numpy()
    return folder / "in.h5"


def race(options: argparse.Namespace, scratch: Path, form: str, rows: int) -> bool:
    stored = torch.randint(0x7C00, (rows, ELEMENTS // rows), dtype=torch.int16).view(torch.float16)
    sources = {
        name: save(scratch / name, form, stored, name != "plain")
        for name in ("plain", "transposed")
    }
    output = scratch / "out.safetensors"
    results: dict[str, list[Usage]] = {name: [] for name in sources}
    for _ in range(options.runs):
        for name, source in sources.items():
            output.unlink(missing_ok=True)
            measure.settle(source.parent, options.cold)
            measure.reclaim_memory(2 * stored.nbytes)
            command: Command = [
                frame.program(options, "coloshard"),
                "convert",
                source,
                "-o",
                output,
                "--quiet",
            ]
            results[name].append(measure.usage_of(command))
    with safe_open(output, "pt") as file:
        is_right = torch.equal(file.get_tensor(file.keys()[0]), stored.t())
    for source in sources.values():
        shutil.rmtree(source.parent)

    print(f"\n{form}, {list(stored.shape)} in the file{'' if is_right else ': WRONG VALUES'}")
    seconds, peaks = {}, {}
    for name, usages in results.items():
        times = [usage.seconds for usage in usages]
        seconds[name], peaks[name] = median(times), max(it.peak_bytes for it in usages) / 2**20
        print(f"  {name:<12}{measure.spread(times):<28}{peaks[name]:6.0f} MiB")
    is_quick = judge(
        "  transposed / plain", seconds["transposed"] / seconds["plain"], MAX_RATIO, "x"
    )
    return (
        judge("  peak resident", peaks["transposed"], MAX_PEAK_MIB, "MiB") and is_quick and is_right
    )


def benchmark(options: argparse.Namespace, scratch: Path) -> bool:
    frame.check_space(scratch, 4 * 2 * ELEMENTS)
    print(f"hardware  {measure.describe_hardware(scratch)}")
    return all([race(options, scratch, *CASES[name]) for name in options.cases])


if __name__ == "__main__":
    sys.exit(frame.run(benchmark, parse_options()))
