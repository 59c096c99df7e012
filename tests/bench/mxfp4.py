#!/usr/bin/env python3
"""Measures `coloshard convert --dtype bf16` on experts in MXFP4, of gpt-oss's shape, beside a copy
of the result, in the default memory budget. Every time includes reaching the disk.

Needs 5 GB of free space. Exits 1 if a target is missed or a value is wrong.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import frame
import measure
from frame import judge, positive
from measure import Command, Usage

OUTPUTS, GROUPS = 5760, 90
EXPERT_BYTES = 2 * OUTPUTS * GROUPS * 32
MAX_RATIO = 1.5
MAX_PEAK_MIB = 160


def parse_options() -> argparse.Namespace:
    parser = frame.option_parser(__doc__)
    add = parser.add_argument
    add("--experts", type=positive, default=64, help="of 33 MB each (default: %(default)s)")
    add("--runs", type=positive, default=3, help="of each, in turn (default: %(default)s)")
    return parser.parse_args()


def benchmark(options: argparse.Namespace, scratch: Path) -> bool:
    size = options.experts * EXPERT_BYTES
    frame.check_space(scratch, 7 * size // 3)
    print(f"hardware  {measure.describe_hardware(scratch)}")
    blocks = torch.randint(256, (options.experts, OUTPUTS, GROUPS, 16), dtype=torch.uint8)
    scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
    packed, plain, copy = (scratch / f"{name}.safetensors" for name in ("packed", "plain", "copy"))
    save_file({"w_blocks": blocks, "w_scales": scales}, packed)

    jobs = {"dequantize": (packed, plain), "copy": (plain, copy)}
    results: dict[str, list[Usage]] = {name: [] for name in jobs}
    program = frame.program(options, "coloshard")
    for _ in range(options.runs):
        for name, (source, output) in jobs.items():
            output.unlink(missing_ok=True)
            measure.settle(scratch, False)
            measure.reclaim_memory(2 * size)
            command: Command = [program, "convert", source, "--dtype", "bf16", "-o", output]
            results[name].append(measure.usage_of([*command, "--quiet"]))
    with safe_open(plain, "pt") as file:
        expected = convert_moe_packed_tensors(blocks[-1:], scales[-1:])
        is_right = torch.equal(file.get_slice("w")[options.experts - 1 :], expected)
    if not is_right:
        print("WRONG VALUES")

    times = {name: [usage.seconds for usage in usages] for name, usages in results.items()}
    for name, seconds in times.items():
        print(f"{name:<12}{measure.spread(seconds)}")
    ratio = median(times["dequantize"]) / median(times["copy"])
    peak = max(usage.peak_bytes for usage in results["dequantize"]) / 2**20
    is_quick = judge("dequantize / copy", ratio, MAX_RATIO, "x")
    return judge("peak resident", peak, MAX_PEAK_MIB, "MiB") and is_quick and is_right


if __name__ == "__main__":
    sys.exit(frame.run(benchmark, parse_options()))
