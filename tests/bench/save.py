#!/usr/bin/env python3
"""Measures `coloshard.save` beside `dcp.save` and `dcp.async_save`: OPT and AdamW on two CPU ranks.

Run it with a Python that has torch and transformers. Exits 1 if a target is missed.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median

import frame
import measure
import opt_model
from frame import judge, positive

RANKS = 2
COPIES = 3  # of each parameter, in 16 bits: the weight and two moments
LIMIT = "writing"
SAVERS = [LIMIT, "save", "dcp.save", "save in the background", "dcp.async_save"]


def parse_options() -> argparse.Namespace:
    parser = frame.option_parser(__doc__)
    add = parser.add_argument
    add("--size", choices=opt_model.SIZES, default="1.3b", help="(default: %(default)s)")
    add("--runs", type=positive, default=3, help="after a first save (default: %(default)s)")
    return parser.parse_args()


def benchmark(options: argparse.Namespace, scratch: Path) -> bool:
    frame.prepare_python_ranks(options)
    size = COPIES * opt_model.SIZES[options.size].bytes
    frame.check_space(scratch, size * 11 // 10)
    print(f"hardware  {measure.describe_hardware(scratch)}")
    print(f"state     {size / 1e9:.1f} GB in bf16; a background save takes twice that in memory")
    print(
        f"\n{'saver':<26}{'pause (range)':<26}{'until on disk (range)':<26}first pause", flush=True
    )

    pause, whole = {}, {}
    for saver in SAVERS:
        command = [*measure.python_command(RANKS), Path(__file__).with_name("save_rank.py")]
        output = measure.output_of([*command, saver, options.size, str(options.runs + 1), scratch])
        first, *runs = json.loads(output.splitlines()[-1])
        pauses, wholes = [run["pause"] for run in runs], [run["whole"] for run in runs]
        pause[saver], whole[saver] = median(pauses), median(wholes)
        times = f"{measure.spread(pauses):<26}{measure.spread(wholes):<26}{first['pause']:5.2f} s"
        print(f"{saver:<26}{times}", flush=True)

    ours = pause["save in the background"]
    print(f"\n{'save / ' + LIMIT:<42}{whole['save'] / whole[LIMIT]:8.2f} x")
    verdicts = [
        judge("save / dcp.save", whole["save"] / whole["dcp.save"], 1, "x"),
        judge("pause / dcp.async_save", ours / pause["dcp.async_save"], 0.5, "x"),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(frame.run(benchmark, parse_options()))
