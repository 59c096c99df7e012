"""The table of results. Each row goes to its file at once, so that a run cut short keeps them."""

import os
import sys


def add_row(stage: str, subject: str, verdict: str, detail: str = "") -> None:
    row = f"{stage:<11}  {subject:<58}  {verdict:<7}  {' '.join(detail.split())}".rstrip()
    print(row)
    with open(os.environ["GPU_RUN_TABLE"], "a") as table:
        print(row, file=table)


if __name__ == "__main__":
    add_row(*sys.argv[1:])
