import os
import subprocess
import sys

import pytest
import trustme

from denoised import AsyncClient, Client, errors
from tests.support.server import Server

APP_KEY = "app-key-0123456789"
SMALL_KEY = "small-key-0123456789"
ADMIN_KEY = "admin-key-0123456789"


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    ca = trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("server", "client"):
        leaf = ca.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def tls_settings(pems):
    return f'[tls]\ncert = "{pems}/server.pem"\nkey = "{pems}/server.key"\n'


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, pems):
    tenants = f"""
[tenants.app]
keys = ["{APP_KEY}"]
[tenants.small]
keys = ["{SMALL_KEY}"]
max_streams = 1
max_queued = 2
[tenants.ops]
keys = ["{ADMIN_KEY}"]
admin = true
"""
    with Server(tmp_path_factory.mktemp("keyed"), config=tenants + tls_settings(pems)) as server:
        yield server


@pytest.fixture(scope="module")
def mutual(tmp_path_factory, pems):
    config = tls_settings(pems) + f'client_ca = "{pems}/ca.pem"\n'
    with Server(tmp_path_factory.mktemp("mutual"), config=config) as server:
        yield server


@pytest.fixture
def connect(keyed, pems):
    return lambda key: Client(f"grpcs://{keyed.url}", api_key=key, ca_cert=pems / "ca.pem")


def test_key_goes_with_every_kind_of_call(connect, monkeypatch):
    for key in (None, "not-one-of-the-servers"):
        with connect(key) as client, pytest.raises(errors.BadApiKeyError):
            client.generate("p")
    monkeypatch.setenv("DENOISED_API_KEY", APP_KEY)
    with connect(None) as client:
        job = client.generate("p")
        assert client.read_image(client.get_job(job.id).id) == job.image


def test_limits_are_reported_at_once_and_a_finished_call_frees_its_stream(connect):
    with connect(SMALL_KEY) as client:
        for _ in range(10):
            client.read_image(client.generate("p").id)
        with client.stream("p", steps=500), pytest.raises(errors.QueueFullError) as streams:
            client.generate("p")
        assert (streams.value.scope, streams.value.limit) == ("streams", 1)
        with pytest.raises(errors.QueueFullError) as queue:
            for _ in range(50):
                client.submit("p", steps=500)
        assert queue.value.limit == 2
        assert queue.value.retry_after > 0
        for job in client.list_jobs():
            client.cancel_job(job.id)


def test_admin_key_loads_and_unloads_models(keyed, connect):
    settings = keyed.config_file.read_text()
    keyed.config_file.write_text(
        f'{settings}\n[models.new]\nsource = "fake:"\n[models.broken]\nsource = "gone"\n'
    )
    with connect(APP_KEY) as client, pytest.raises(errors.NotAllowedError):
        client.load_model("new")
    with connect(ADMIN_KEY) as admin:
        model = admin.load_model("new")
        assert (model.name, model.defaults.steps, model.size_multiple) == ("new", 4, 8)
        assert admin.reload_model("new") == model
        assert model in admin.list_models()
        with pytest.raises(errors.ModelLoadFailedError, match="gone does not exist"):
            admin.load_model("broken")
        admin.unload_model("new")
        assert [model.name for model in admin.list_models()] == ["fake"]


def test_untrusted_or_unexpected_tls_says_what_to_check(keyed):
    stranger = trustme.CA().cert_pem.bytes()
    with pytest.raises(errors.UnavailableError, match="certificates"):
        Client(f"grpcs://{keyed.url}", ca_cert=stranger, retry_for=0).list_models()
    with pytest.raises(errors.UnavailableError, match="needs grpcs://"):
        Client(keyed.url, retry_for=0).list_models()


async def test_mutual_tls_admits_only_a_client_with_a_certificate(mutual, pems):
    url, ca = f"grpcs://{mutual.url}", (pems / "ca.pem").read_text()
    async with AsyncClient(url, ca_cert=ca, retry_for=0) as client:
        with pytest.raises(errors.UnavailableError):
            await client.list_models()
    cert, key = (pems / "client.pem").read_bytes(), str(pems / "client.key")
    async with AsyncClient(url, ca_cert=ca, client_cert=cert, client_key=key) as client:
        assert (await client.generate("p")).state == "succeeded"


def test_command_line_takes_certificates_and_fails_in_one_line_without(mutual, pems):
    def models(*options, **variables):
        command = [sys.executable, "-m", "denoised", "models", "--url", f"grpcs://{mutual.url}"]
        return subprocess.run(
            [*command, *options],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            cwd=pems,
        )

    refused = models()
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
    admitted = models(
        "--client-cert", "client.pem", "--client-key", "client.key", DENOISED_CA_CERT="ca.pem"
    )
    assert "fake" in admitted.stdout
