#!/usr/bin/env python3
"""Reshards a checkpoint from S3 to S3, beside a download and an upload of it by rclone.

Both use one SeaweedFS on loopback. Exits 1 if the reshard takes over 1.2 times as long, or more
than the default budget and 64 MiB.
"""

import argparse
import contextlib
import os
import shutil
import sys
from pathlib import Path
from statistics import median

import frame
import measure
import opt_model
import s3_server
from frame import judge, positive


def parse_options() -> argparse.Namespace:
    parser = frame.option_parser(__doc__)
    add = parser.add_argument
    add("--size", choices=opt_model.SIZES, default="1.3b", help="default: %(default)s")
    add("--mesh", default="2x4", help="to reshard to, from 4 ranks (default: %(default)s)")
    add("--repeats", type=positive, default=3, help="the median counts (default: %(default)s)")
    return parser.parse_args()


def point_at(url: str) -> None:
    """rclone's remote is called `store`."""
    environment = s3_server.client_environment(url)
    remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": url}
    remote |= {"ACCESS_KEY_ID": s3_server.KEY_ID, "SECRET_ACCESS_KEY": s3_server.SECRET}
    os.environ.clear()
    os.environ.update(environment, RCLONE_CONFIG=os.devnull)
    os.environ.update({f"RCLONE_CONFIG_STORE_{key}": value for key, value in remote.items()})


def compare(options: argparse.Namespace, scratch: Path, rclone: str) -> bool:
    coloshard = frame.program(options, "coloshard")
    model, copy, source = scratch / "model", scratch / "copy", "s3://source/shards"
    opt_model.write_model(model, opt_model.SIZES[options.size])
    measure.output_of([rclone, "mkdir", "store:source"])
    measure.output_of([coloshard, "distribute", model, "--mesh", "4", "--quiet", "-o", source])
    shutil.rmtree(model)

    def in_new_bucket(*commands: measure.Command) -> measure.Usage:
        """Deleting a bucket is what frees the server's disk."""
        measure.output_of([rclone, "mkdir", "store:output"])
        os.sync()
        usages = [measure.usage_of(command) for command in commands]
        measure.output_of([rclone, "purge", "--quiet", "store:output"])
        shutil.rmtree(copy, ignore_errors=True)
        seconds, cpu = sum(u.seconds for u in usages), sum(u.cpu_seconds for u in usages)
        return measure.Usage(seconds, max(u.peak_bytes for u in usages), cpu)

    reshard: measure.Command = [coloshard, "reshard", source, "--mesh", options.mesh, "--quiet"]
    reshard += ["--overwrite", "-o", "s3://output/shards"]
    download: measure.Command = [rclone, "copy", "store:source/shards", copy]
    upload: measure.Command = [rclone, "copy", copy, "store:output/shards"]
    ours, theirs = [], []
    for _ in range(options.repeats):
        ours.append(in_new_bucket(reshard))
        theirs.append(in_new_bucket(download, upload))
    rows = {"reshard": ours, "rclone down and up": theirs}
    rows["reshard, then again over it"] = [in_new_bucket(reshard, reshard)]
    for label, runs in rows.items():
        cpu, peak = median(u.cpu_seconds for u in runs), max(u.peak_bytes for u in runs) / 2**20
        print(f"{label:<30}{measure.spread([u.seconds for u in runs])}", end="")
        print(f"  CPU {cpu:.1f} s  peak {peak:.0f} MiB")
    ratio = median(u.seconds for u in ours) / median(u.seconds for u in theirs)
    is_quick = judge("time, against rclone's", ratio, 1.2, "x")
    return judge("peak memory", max(u.peak_bytes for u in ours) / 2**20, 192, "MiB") and is_quick


def benchmark(options: argparse.Namespace, scratch: Path) -> bool:
    weed, rclone = s3_server.find_tool("weed"), s3_server.find_tool("rclone")
    if not weed or not rclone:
        sys.exit("this needs weed and rclone, on PATH or in the folder COLOSHARD_S3_TOOLS")
    frame.check_space(scratch, 5 * opt_model.SIZES[options.size].bytes)
    print(measure.describe_hardware(scratch))
    with contextlib.closing(s3_server.Server(weed, scratch / "server")) as server:
        point_at(server.url)
        return compare(options, scratch, rclone)


if __name__ == "__main__":
    sys.exit(frame.run(benchmark, parse_options()))
