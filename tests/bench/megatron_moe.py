#!/usr/bin/env python3
"""Converts a mixture of experts from Megatron's form to the Hub's and back, beside `cp -r` and
`sync`, and beside a PyTorch script that loads, maps and saves.

The mixture has the layers of Qwen3-30B-A3B, in fp16, but only a few of them. Megatron-Core saves
it, in the pieces of tp=2 and any ep. It needs three times its size in free space, and the script
twice its size in memory. Exits 1 if a target is missed.
"""

import argparse
import shutil
import sys
from pathlib import Path

import experts
import files
import frame
import measure
from frame import positive

MAX_RATIO = 1.2
TO_HUB = files.Job("merge", MAX_RATIO, peers=("exporting",))
TO_MEGATRON = files.Job("convert --format megatron", MAX_RATIO, peers=("importing",))


def parse_options() -> argparse.Namespace:
    parser = frame.option_parser(__doc__)
    add = parser.add_argument
    add("--layers", type=positive, default=3, help="of 1.25 GB each (default: %(default)s)")
    add("--runs", type=positive, default=3, help="of each, in turn (default: %(default)s)")
    add("--cold", action="store_true", help="evict the source from the page cache before each run")
    add("--no-peers", action="store_true", help="leave out the PyTorch script")
    parser.set_defaults(against=None)
    return parser.parse_args()


class Track(files.Track):
    """Whatever the source, the output has to equal the model that it was made from."""

    def __init__(
        self, options: argparse.Namespace, source: Path, job: files.Job, size: int
    ) -> None:
        super().__init__(options, source.parent, job, size)
        self.source, self.in_memory = source, False

    def check(self) -> None:
        model = self.source.parent / "model"
        measure.output_of([self.coloshard, "diff", model, self.output, "--quiet"])


def benchmark(options: argparse.Namespace, scratch: Path) -> bool:
    print(f"hardware  {measure.describe_hardware(scratch)}")
    model, saved = scratch / "model", scratch / "megatron"
    size = experts.write_mixture(frame.program(options, "coloshard"), model, options.layers)
    frame.check_space(scratch, 2 * size)
    script = Path(__file__).with_name("file_peer.py")
    measure.output_of([sys.executable, script, "importing", model, saved])
    shutil.copy(model / "config.json", saved)
    tracks = [Track(options, saved, TO_HUB, size), Track(options, model, TO_MEGATRON, size)]
    return all([files.race(track, options.runs, not options.no_peers) for track in tracks])


if __name__ == "__main__":
    sys.exit(frame.run(benchmark, parse_options()))
