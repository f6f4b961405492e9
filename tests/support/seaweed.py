"""A real S3 server on loopback: SeaweedFS, from the ``PATH`` or from where ``.ci/run`` installs it."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

KEY = "tester"
SECRET = "s3cr3t/of+the-tests"
ABSENT = "needs SeaweedFS: micromamba create -y -p .venv/seaweedfs -c conda-forge seaweedfs"
_PORTS = [f"-{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def program():
    return shutil.which("weed") or shutil.which("weed", path=Path(sys.prefix, "seaweedfs", "bin"))


def options_for(port):
    """``storage_options`` for a server on this port. The client gives up at once if nobody listens."""
    config = {"retries": {"total_max_attempts": 1}}
    return {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}", "config_kwargs": config}


@contextlib.contextmanager
def server(folder, bucket="runs"):
    """Yield the port of a server that has an empty bucket."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        ports = {option: probe.getsockname()[1] for option, probe in zip(_PORTS, probes)}
    command = [program(), "server", "-ip=127.0.0.1", "-master.telemetry=false", "-s3", f"-dir={folder}"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=0", "-s3.port.iceberg=0"]
    command += [f"-{name}.localSocket={folder}/{name}.sock" for name in ("filer", "s3")]
    command += [f"{option}={port}" for option, port in ports.items()]
    environment = os.environ | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    log = Path(folder, "log")
    with open(log, "wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        _wait(process, ports["-s3.port"], bucket, log)
        yield ports["-s3.port"]
    finally:
        process.kill()
        process.wait()


def _wait(process, port, bucket, log):
    import s3fs

    store = s3fs.S3FileSystem(**options_for(port))
    end = time.monotonic() + 120
    while True:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            store.makedirs(bucket, exist_ok=True)
            store.pipe_file(f"{bucket}/ready", bytes(1 << 20))  # The first large object waits for a volume.
            return store.rm_file(f"{bucket}/ready")
        except Exception as error:
            if process.poll() is not None or time.monotonic() > end:
                raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}") from error
            time.sleep(0.2)
