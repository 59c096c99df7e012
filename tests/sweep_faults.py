"""Usage: python tests/sweep_faults.py [JOB ...]

Tries a fault at every call to storage of the jobs in support/sweep.py, and prints their number.
COLOSHARD_BUILD names the build, and TMPDIR where to work; /dev/shm is the quickest.
"""

import os
import sys
import tempfile

from support.sweep import JOBS, Trials


def sweep(name):
    trials, failures = Trials(name), 0
    for point in trials.points:
        try:
            trials.try_point(*point)
        except AssertionError as error:
            failures += 1
            print(f"{name}: {point}: {error}")
    print(f"{name:26} {len(trials.points):5} fault points, {failures} failed", flush=True)
    return len(trials.points), failures


def main():
    results = []
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            results.append(sweep(name))
    points, failures = map(sum, zip(*results, strict=True))
    print(f"{points} fault points, {failures} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
