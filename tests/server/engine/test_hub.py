"""Hub ids, against a mock hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.pipelines import save_pipeline

COMMIT = "a" * 40
_ROUTE = re.compile(r"(/api/models)?/(\w+/\w+)(?:/(resolve|revision|tree)/(\w+)/?(.*))?")

# The hub's address is read on import, so the engine runs in a process of its own.
_READ_EACH = """
import json, sys
import huggingface_hub.constants
from denoised_server.engine.diffusers_engine import DiffusersEngine
from denoised_server.engine.interface import EngineOptions, ModelError, ModelSource

engine, outcomes = DiffusersEngine(EngineOptions("cpu")), {}
for name, settings in json.loads(sys.argv[1]).items():
    huggingface_hub.constants.HF_HUB_OFFLINE = name.startswith("offline")
    try:
        outcomes[name] = engine.read(name, ModelSource(**settings)).size_bytes
    except ModelError as error:
        outcomes[name] = str(error)
print(json.dumps(outcomes))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.agents.add(self.headers["User-Agent"])
        route = _ROUTE.fullmatch(self.path.partition("?")[0])
        api, repository, action, revision, name = route.groups() if route else [None] * 5
        folder = self.server.repositories.get(repository)
        if repository == "acme/gated" and not api:
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        if folder is None:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}
        tags = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if action == "tree":
            tree = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": tags[f]} for f in files
            ]
            return self._send(200, json.dumps(tree).encode(), {})
        if api:
            info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
            return self._send(200, json.dumps(info).encode(), {})
        if name not in files:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        return self._send(200, files[name], {"ETag": tags[name], "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(zoo, tmp_path_factory):
    adapted = zoo.source("sd+")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.agents = set()
    server.repositories = {
        "acme/sd": Path(adapted.source),
        "acme/gated": Path(adapted.source),
        "acme/edges": Path(adapted.controlnets["edges"]),
        "acme/styles": Path(adapted.loras["ink"]).parent,
        "acme/pickled": save_pipeline("sd", tmp_path_factory.mktemp("p"), safe_serialization=False),
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def outcomes(hub, tmp_path_factory):
    adapters = {"loras": {"ink": "acme/styles/ink.safetensors"}, "controlnets": {"e": "acme/edges"}}
    cases = {
        "offline before": {"source": "acme/sd"},
        "plain": {"source": "acme/sd"},
        "offline after": {"source": "acme/sd"},
        "adapted": {"source": "acme/sd", **adapters},
        "unknown": {"source": "acme/unknown"},
        "gated": {"source": "acme/gated"},
        "revision": {"source": "acme/sd", "revision": "v9"},
        "pickled": {"source": "acme/pickled"},
        "no pipeline": {"source": "acme/edges"},
    }
    inherited = {k: v for k, v in os.environ.items() if not re.match(r"HF_|.*_proxy", k, re.I)}
    environment = {
        **inherited,
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path_factory.mktemp("cache")),
    }
    command = [sys.executable, "-c", _READ_EACH, json.dumps(cases)]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert child.stderr == ""
    return json.loads(child.stdout)


def test_a_hub_model_is_downloaded_and_then_needs_no_network(zoo, outcomes):
    assert outcomes["plain"] == outcomes["offline after"] == zoo.info("sd").size_bytes


def test_adapters_come_from_the_hub_too(outcomes):
    assert outcomes["adapted"] > outcomes["plain"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("offline before", "the hub cannot be reached"),
        ("unknown", "acme/unknown is neither a folder here nor a model on the hub"),
        ("gated", "accept its licence on its hub page, then set HF_TOKEN"),
        ("revision", "check `revision`"),
        ("pickled", "set `allow_pickle`"),
        ("no pipeline", "has no model_index.json"),
    ],
)
def test_a_hub_refusal_is_one_line_that_says_what_to_do(outcomes, case, message):
    assert message in outcomes[case]
    assert "\n" not in outcomes[case]


def test_the_hub_is_told_nothing_about_this_machine(hub, outcomes):
    assert hub.agents
    assert not [agent for agent in hub.agents if re.search(r"torch/|session_id|agent/", agent)]
