"""Usage: after_rendezvous.py JOB RANK SIZE ID INTERFACE

What rendezvous_probe runs on each rank. It connects to the listener that NCCL has opened on rank
0, as NCCL itself would next, and writes what it found to JOB-RANK.json.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

job, rank, size, hexadecimal, interface = sys.argv[1:]

# NCCL's id is a random number of 8 bytes, followed by the listener's struct sockaddr.
place = bytes.fromhex(hexadecimal)[8:]
family = int.from_bytes(place[:2], sys.byteorder)
host = socket.inet_ntop(family, place[4:8] if family == socket.AF_INET else place[8:24])
with socket.create_connection((host, int.from_bytes(place[2:4], "big")), timeout=60) as call:
    call.sendall(bytes(8))  # NCCL ignores a caller with another number, and listens on.

variables = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
found = {"id": hexadecimal, "host": host, "interface": interface, "variables": variables}
Path(f"{job}-{rank}.json").write_text(json.dumps(found))

deadline = time.monotonic() + 60
while rank == "0" and len(list(Path().glob(f"{job}-*.json"))) < int(size):
    assert time.monotonic() < deadline, "not every rank reached NCCL's listener"
    time.sleep(0.01)
