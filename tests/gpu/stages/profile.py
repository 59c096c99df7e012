"""Each kernel's time in a step of Llama 1B cut to two layers, from Nsight Compute."""

import csv
import re
from collections import Counter
from pathlib import Path

from stages import host
from stages.large_models import Work

WORK = Work("llama-1b-cut", batch=4, seq_len=2048, steps=1)
OPTIONS = "--clock-control none --cache-control none --metrics gpu__time_duration.sum --csv"
ROWS = 8  # in the table; the log has all


def main() -> None:
    if host.REHEARSAL:
        host.add_row("ncu", "skipped", "it cannot see the harness's kernels")
        return
    profiler = host.find_tool("ncu")
    if not profiler:
        return
    WORK.write_batches()
    WORK.colotrain("--no-save", (profiler, *OPTIONS.split(), "--log-file", "launches.csv"))
    lines = [line for line in Path("launches.csv").read_text().splitlines() if line[:1] == '"']
    nanoseconds, launches = Counter(), Counter()
    for launch in csv.DictReader(lines):
        name = re.split(r"[<(]", launch["Kernel Name"].split("unnamed>::", 1)[-1])[0]
        nanoseconds[name] += float(launch["Metric Value"].replace(",", ""))
        launches[name] += 1
    assert launches, "ncu saw no kernel"
    for place, (name, time) in enumerate(nanoseconds.most_common()):
        figure = f"{time / 1e6:.2f} ms, {time / nanoseconds.total():.0%}; {launches[name]} launches"
        if place < ROWS:
            host.add_figure(name[:58], figure)
        else:
            print(name, figure)
