import trustme

from denoised.v1 import images_pb2 as pb
from tests.support.redis import RedisServer
from tests.support.rpc import Rpc
from tests.support.server import Server, free_port


def test_unreachable_redis_gets_one_clear_message_without_its_password(tmp_path):
    server = Server(tmp_path, config=f'store = "redis://:hunter2@127.0.0.1:{free_port()}"')

    assert "cannot use Redis at redis://127.0.0.1:" in server.only_error()
    assert "hunter2" not in server.log()


def test_data_from_a_newer_version_is_refused_and_left_alone(tmp_path):
    with RedisServer(tmp_path) as redis:
        redis.client.set("denoised:format", 99)
        server = Server(tmp_path, config=f'store = "{redis.url}"')

        assert "format 99, written by a newer denoised" in server.only_error()
        assert redis.client.keys() == [b"denoised:format"]


def test_tls_and_a_password_work_and_an_eviction_policy_is_warned_of(tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "redis.pem"
    )
    options = [
        *("--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem),
        *("--tls-auth-clients", "no", "--requirepass", "hunter2"),
        *("--maxmemory-policy", "allkeys-lru"),
    ]
    config = f'store = "rediss://:hunter2@127.0.0.1:{port}/3?ssl_ca_certs={ca}"'
    with RedisServer(tmp_path, *options), Server(tmp_path, config=config) as server:
        assert Rpc(server.url).run().state == pb.JOB_STATE_SUCCEEDED
        assert "set maxmemory-policy to noeviction" in server.log()
        assert "hunter2" not in server.log()
