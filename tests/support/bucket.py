"""A real S3-compatible server on loopback: SeaweedFS, with one bucket."""

import json
import subprocess
from contextlib import contextmanager, suppress

import httpx

from tests.support.programs import require
from tests.support.server import free_port, wait_until

BUCKET_URL = "s3://pictures/denoised"


@contextmanager
def s3_server(folder):
    """Gives the AWS_* variables that lead to it."""
    weed = require("weed", "micromamba install -c conda-forge seaweedfs")
    credentials = {"accessKey": "test-key", "secretKey": "test-secret"}
    identity = {"name": "test", "credentials": [credentials], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    command = [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=16"),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-volume.max=20"),
        *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")),
        *(f"-{part}.port={port}" for part, port in ports.items()),
        *(f"-{part}.port.grpc={free_port()}" for part in ports),
    ]

    def is_ready():
        with suppress(httpx.TransportError), httpx.Client(trust_env=False) as client:
            client.get(f"http://127.0.0.1:{ports['s3']}/status")
            probe = f"http://127.0.0.1:{ports['filer']}/buckets/pictures/ready"
            return client.put(probe, content=b"makes the bucket").is_success
        return False

    with (folder / "weed.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        wait_until(is_ready, 120, "SeaweedFS")
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": credentials["accessKey"],
            "AWS_SECRET_ACCESS_KEY": credentials["secretKey"],
        }
    finally:
        process.kill()
        process.wait()
