"""SeaweedFS on loopback: a real S3 server, which checks signatures."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

KEY_ID, SECRET = "AKIDOFTHETESTS", "the/secret+of-the-tests"
START_SECONDS = 120


def find_tool(name: str) -> str | None:
    """`weed` or `rclone`, which tools/setup.sh installs."""
    return shutil.which(name, path=os.environ.get("COLOSHARD_S3_TOOLS"))


def client_environment(url: str) -> dict[str, str]:
    """This process's environment, with every AWS setting replaced so that only `url` is asked."""
    others = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
    return others | {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class Server:
    def __init__(self, weed: str, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        actions = ["Admin", "Read", "Write", "List"]
        users = {"identities": [{"name": "tests", "credentials": keys, "actions": actions}]}
        (folder / "users.json").write_text(json.dumps(users))
        services = ("master", "volume", "filer", "s3")
        names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        self.url = f"http://127.0.0.1:{self.port}"
        flags = (
            "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=127.0.0.1 -s3.port.iceberg=0 "
            "-s3.config=users.json -master.telemetry=false -master.peers=none -volume.max=1000 "
            "-master.volumeSizeLimitMB=1024 -volume.minFreeSpace=0 "
            "-filer.localSocket=filer.sock -s3.localSocket=s3.sock"
        )
        command = [weed, "server", *flags.split(), *(f"-{k}={v}" for k, v in ports.items())]
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            self.await_start()
        except BaseException:
            self.close()
            raise

    def await_start(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=START_SECONDS)
            try:
                connection.request("GET", "/")
                connection.getresponse().read()
                return
            except OSError:
                time.sleep(0.1)
            finally:
                connection.close()
        raise OSError(f"SeaweedFS did not start:\n{self.log.read_text()[-2000:]}")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
