"""Ends a stage that is out of time, after writing down what its processes were doing."""

import contextlib
import faulthandler
import os
import shutil
import subprocess
import threading
from pathlib import Path

from stages import host

OUT_OF_TIME = 124
TOOL_SECONDS = 6


def _processes() -> list[int]:
    """The others in this process's group, which is the stage's."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(entry.name)) == os.getpgrp():
                found.append(int(entry.name))
    return sorted(set(found) - {os.getpid(), os.getppid()})


def _show_threads(pid: int) -> None:
    """Needs no tool: the kernel tells where each thread sleeps."""
    with contextlib.suppress(OSError):
        print(f"process {pid}:", Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
        for task in Path(f"/proc/{pid}/task").iterdir():
            name, waits_in = ((task / file).read_text().strip() for file in ["comm", "wchan"])
            print(f"    thread {task.name} ({name}) waits in {waits_in}")


def _show(*command: str) -> None:
    print("$", *command)
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(command, stdin=subprocess.DEVNULL, timeout=TOOL_SECONDS, check=False)


def _give_up() -> None:
    host.add_row("out of time", "FAILED", "log.txt has what each process was doing")
    faulthandler.dump_traceback()
    processes = _processes()
    for pid in processes:
        _show_threads(pid)
    _show("nvidia-smi")
    debugger = shutil.which("gdb") or shutil.which("cuda-gdb")
    for pid in processes[:3] if debugger else []:
        _show(debugger, "-nx", "-batch", "-p", str(pid), "-ex", "thread apply all backtrace 12")
    os._exit(OUT_OF_TIME)


def watch(seconds: float) -> None:
    timer = threading.Timer(seconds, _give_up)
    timer.daemon = True
    timer.start()
