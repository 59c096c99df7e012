#!/usr/bin/env python3
"""Measures distribute, reshard, merge and a cast on an OPT-shaped model in fp16, each beside the
machine's limit and its peers. Every time includes reaching the disk.

In a memory file system (--dir /dev/shm) the limit is a copy on as many threads. Needs four times
the model's size in free space, or twice for one distribute. Exits 1 if a target is missed.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import frame
import measure
import opt_model
from frame import judge, positive
from measure import Command, Usage

THREADS = measure.default_threads()
MAX_PEAK_MIB = 160
MAX_RATIO_IN_MEMORY = 1.3


@dataclass(frozen=True)
class Job:
    command: str
    max_ratio: float = 1.05
    peers: tuple[str, ...] = ()
    from_shards: bool = False
    growth: int = 1  # of the output over the source


JOBS = {
    "8": Job("distribute --mesh 8", peers=("slicing", "dcp")),
    "2x4": Job("distribute --mesh 2x4"),
    "reshard": Job("reshard --mesh 4x2", from_shards=True),
    "merge": Job("merge", from_shards=True),
    "fp32": Job("convert --dtype fp32", max_ratio=1.1, peers=("casting",), growth=2),
}


def parse_options() -> argparse.Namespace:
    parser = frame.option_parser(__doc__)
    add = parser.add_argument
    add("--size", choices=opt_model.SIZES, default="1.3b", help="of OPT (default: %(default)s)")
    add("--jobs", choices=JOBS, nargs="+", default=list(JOBS), help="default: all")
    add("--runs", type=positive, default=3, help="of each, in turn (default: %(default)s)")
    add("--cold", action="store_true", help="evict the source from the page cache before each run")
    add("--no-peers", action="store_true", help="leave out the scripts that need PyTorch")
    add(
        "--against",
        type=Path,
        metavar="BUILD",
        help="also run another build, such as the last commit's",
    )
    return parser.parse_args()


class Track:
    """Where the contenders for a job run, one at a time, from the same state of the machine."""

    def __init__(self, options: argparse.Namespace, scratch: Path, job: Job, size: int) -> None:
        self.job, self.cold = job, options.cold
        self.coloshard = frame.program(options, "coloshard")
        self.other: Path | None = (
            options.against and options.against.resolve() / "bin" / "coloshard"
        )
        self.size = size * job.growth
        self.source = scratch / ("shards" if job.from_shards else "model")
        self.output = scratch / "output"
        self.in_memory = measure.file_system_of(scratch) == "tmpfs"
        self.output_sizes: list[int] = []

    def rest(self) -> None:
        shutil.rmtree(self.output, ignore_errors=True)
        measure.settle(self.source, self.cold)

    def time(self, command: Command) -> Usage:
        self.rest()
        measure.reclaim_memory(self.size)
        return measure.usage_of(command)

    def script(self, name: str, *arguments: str) -> Usage:
        """It times itself, so that starting Python and importing PyTorch are left out."""
        self.rest()
        script = Path(__file__).with_name("file_peer.py")
        command: Command = [sys.executable, script, name, self.source, self.output, *arguments]
        return Usage(**json.loads(measure.output_of(command)))

    def ours(self, program: Path | None = None) -> Usage:
        words = self.job.command.split()
        usage = self.time(
            [program or self.coloshard, *words, self.source, "-o", self.output, "--quiet"]
        )
        self.output_sizes = [path.stat().st_size for path in self.output.glob("*.safetensors")]
        return usage

    def limit(self) -> Usage:
        if self.in_memory:
            return self.script("copying", str(THREADS), *map(str, self.output_sizes))
        if self.job.growth > 1:
            files = sorted(self.source.glob("*.safetensors")) * self.job.growth
            write = 'mkdir "$0" && cat "$@" > "$0/all" && sync'
            return self.time(["sh", "-c", write, self.output, *files])
        cp = measure.copy_command(self.source / "config.json", self.source.parent)
        return self.time(["sh", "-c", '"$@" && sync', "sh", *cp, self.source, self.output])

    def check(self) -> None:
        measure.output_of([self.coloshard, "diff", self.source, self.output, "--quiet"])


def race(track: Track, runs: int, with_peers: bool) -> bool:
    contenders: dict[str, Callable[[], Usage]] = {"coloshard": track.ours, "limit": track.limit}
    if track.other:
        contenders["other build"] = lambda: track.ours(track.other)
    for peer in track.job.peers if with_peers else ():
        contenders[peer] = lambda name=peer: track.script(name)  # type: ignore[misc]
    results: dict[str, list[Usage]] = {name: [] for name in contenders}
    for run in range(runs):
        for name, contender in contenders.items():
            results[name].append(contender())
            if run == 0 and name == "coloshard":
                track.check()

    print(f"\n{track.job.command}")
    seconds, peaks = {}, {}
    for name, usages in results.items():
        times = [usage.seconds for usage in usages]
        seconds[name], peaks[name] = median(times), max(it.peak_bytes for it in usages) / 2**20
        print(f"  {name:<12}{measure.spread(times):<28}{peaks[name]:6.0f} MiB")
    ours = seconds.pop("coloshard")
    targets = {"limit": MAX_RATIO_IN_MEMORY if track.in_memory else track.job.max_ratio}
    verdicts = [
        judge(f"  coloshard / {name}", ours / theirs, targets.get(name, 1), "x")
        for name, theirs in seconds.items()
    ]
    return judge("  peak resident", peaks["coloshard"], MAX_PEAK_MIB, "MiB") and all(verdicts)


def benchmark(options: argparse.Namespace, scratch: Path) -> bool:
    size, jobs = opt_model.SIZES[options.size], [JOBS[name] for name in options.jobs]
    needs_shards = any(job.from_shards for job in jobs)
    copies = 1 + needs_shards + max(job.growth for job in jobs)
    frame.check_space(scratch, copies * size.bytes + (256 << 20))  # with a margin for replicas
    print(f"hardware  {measure.describe_hardware(scratch)}")
    print(f"model     OPT-{options.size}, {size.bytes / 1e9:.1f} GB")
    print(f"source    {'evicted from' if options.cold else 'read through'} the cache before a run")
    opt_model.write_model(scratch / "model", size)
    if needs_shards:
        distribute: Command = [frame.program(options, "coloshard"), "distribute", scratch / "model"]
        measure.output_of([*distribute, "--mesh", "2x4", "-o", scratch / "shards", "--quiet"])
    tracks = [Track(options, scratch, job, size.bytes) for job in jobs]
    return all([race(track, options.runs, not options.no_peers) for track in tracks])


if __name__ == "__main__":
    sys.exit(frame.run(benchmark, parse_options()))
