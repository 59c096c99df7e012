#!/usr/bin/env python3
"""Measures `coloshard.materialize` beside other loaders: OPT-1.3B in fp16, into two CPU ranks.

With --shares it counts instead what each of four ranks reads, from each kind of source into each
kind of shard. That needs DeepSpeed, and 16 GB of memory to make its checkpoint.

Run it with a Python that has torch and transformers. Exits 1 if a target is missed.
"""

import argparse
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path
from statistics import median

import frame
import measure
import opt_model
from frame import judge, positive
from training import Record

RANKS = 2
LIMIT, OURS = "reading", "materialize"
PEERS = ["dcp.load", "from_pretrained", "safetensors"]
OPTIONAL_PEERS = ["fastsafetensors", "runai_model_streamer"]
MAX_EXCESS_MIB = 200

MAX_COST = 1.25
# How `coloshard distribute` makes a source. The ranks save the others.
DISTRIBUTED = {
    "dp4": ["--mesh", "4"],
    "tp4": ["--mesh", "1x4"],
    "3x2": ["--mesh", "3x2"],
    "compressed": ["--mesh", "3", "--compress"],
}
SOURCES = ["safetensors", *DISTRIBUTED, "torch.pt", "dcp", "zero3"]


def parse_options() -> argparse.Namespace:
    parser = frame.option_parser(__doc__)
    add = parser.add_argument
    add("--runs", type=positive, default=3, help="of each loader, in turn (default: %(default)s)")
    add("--cold", action="store_true", help="evict the source from the page cache before each run")
    add("--size", choices=opt_model.SIZES, default="1.3b", help="(default: %(default)s)")
    add("--shares", action="store_true", help="count each rank's reads, over what it keeps")
    add("--sources", nargs="+", choices=SOURCES, default=SOURCES, help="for --shares")
    return parser.parse_args()


def load_once(loader: str, model: Path, cold: bool) -> Record:
    measure.settle(model, cold)
    rank = Path(__file__).with_name("load_rank.py")
    output = measure.output_of([*measure.python_command(RANKS), rank, loader, model])
    result: Record = json.loads(output.splitlines()[-1])
    return result


def find_peers() -> list[str]:
    absent = [name for name in OPTIONAL_PEERS if not importlib.util.find_spec(name)]
    if absent:
        print(f"left out  not installed: {', '.join(absent)}")
    return [name for name in PEERS + OPTIONAL_PEERS if name not in absent]


def checksums(run: Record) -> list[int]:
    return [rank["checksum"] for rank in run["ranks"]]


def on_sharing_ranks(*arguments: str | Path) -> str:
    ranks = Path(__file__).with_name("share_ranks.py")
    return measure.output_of([sys.executable, ranks, *arguments])


def load_shares(options: argparse.Namespace, model: Path, name: str) -> Record:
    """Makes the source, and gives each rank's figures for each kind of shard."""
    folder = model.with_name("source")
    folder.mkdir()
    source = model if name == "safetensors" else folder / name
    if name in DISTRIBUTED:
        coloshard = frame.program(options, "coloshard")
        measure.output_of([coloshard, "distribute", model, *DISTRIBUTED[name], "-o", source])
    elif source != model:
        on_sharing_ranks("save", model, source)
    os.sync()
    result: Record = json.loads(on_sharing_ranks("load", model, source).splitlines()[-1])
    shutil.rmtree(folder)
    return result


def count_shares(options: argparse.Namespace, model: Path) -> bool:
    print("\nsource       into         each rank's reads over its share   loading (one run)")
    ranks: list[Record] = []
    first: dict[str, list[int]] = {}
    for name in options.sources:
        for target, found in load_shares(options, model, name).items():
            values = checksums({"ranks": found})
            if values != first.setdefault(target, values):
                sys.exit(f"{name} and {options.sources[0]} gave {target} different values")
            costs = "  ".join(f"{rank['cost']:.3f}" for rank in found)
            print(f"{name:<13}{target:<13}{costs:<35}{found[0]['seconds']:5.2f} s", flush=True)
            ranks += found
    print()
    cost, excess = (max(rank[key] for rank in ranks) for key in ["cost", "excess"])
    reads_little = judge("most reads over the share", cost, MAX_COST, "x")
    return judge("peak above the shard", excess / 2**20, MAX_EXCESS_MIB, "MiB") and reads_little


def compare_loaders(options: argparse.Namespace, model: Path) -> bool:
    peers = find_peers()
    results: dict[str, list[Record]] = {name: [] for name in [LIMIT, OURS, *peers]}
    for _ in range(options.runs):
        for loader, runs in results.items():
            runs.append(load_once(loader, model, options.cold))
    ours = results[OURS]
    for peer in peers:
        if any(checksums(run) != checksums(ours[0]) for run in ours + results[peer]):
            sys.exit(f"{peer} and {OURS} gave the ranks different values")

    print("\nloader                 loading (range)        with building   peak of a rank")
    loading, whole = {}, {}
    for loader, runs in results.items():
        times = [run["loading"] for run in runs]
        loading[loader], whole[loader] = median(times), median(run["whole"] for run in runs)
        peak = max(rank["peak"] for run in runs for rank in run["ranks"]) / 2**20
        print(f"{loader:<22}{measure.spread(times):<24}{whole[loader]:6.2f} s{peak:14.0f} MiB")
    excess = max(rank["peak"] - rank["bytes"] for run in ours for rank in run["ranks"])
    print(f"\n{OURS + ' / ' + LIMIT:<42}{loading[OURS] / loading[LIMIT]:8.2f} x")
    verdicts = [judge("peak above the shard", excess / 2**20, MAX_EXCESS_MIB, "MiB")]
    for peer in peers:
        seconds = whole if peer == "from_pretrained" else loading  # which builds the model too
        verdicts.append(judge(f"{OURS} / {peer}", seconds[OURS] / seconds[peer], 1, "x"))
    return all(verdicts)


def benchmark(options: argparse.Namespace, scratch: Path) -> bool:
    frame.prepare_python_ranks(options)
    size, model = opt_model.SIZES[options.size], scratch / "model"
    frame.check_space(scratch, size.bytes * (8 if options.shares else 1))
    print(f"hardware  {measure.describe_hardware(scratch)}", flush=True)
    opt_model.write_model(model, size)
    return (count_shares if options.shares else compare_loaders)(options, model)


if __name__ == "__main__":
    sys.exit(frame.run(benchmark, parse_options()))
