"""TLS, and the lists of who may open a volume."""

import json
import os
import random
import socket

import nbd
import pytest

import wire
from serving import MIB, run, volume, wait_until

NOBODY = 65534


def certify(folder, role, subject, authority=None, *extensions):
    folder.mkdir(exist_ok=True)
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2".split()
    words += ["-keyout", folder / f"{role}-key.pem", "-out", folder / f"{role}-cert.pem", "-subj", f"/CN={subject}"]
    if authority:
        words += ["-CA", authority / "ca-cert.pem", "-CAkey", authority / "ca-key.pem"]
    for extension in ("basicConstraints=CA:FALSE" if authority else "keyUsage=keyCertSign", *extensions):
        words += ["-addext", extension]
    run(*words)


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """The server's files, and a folder for each client. All clients trust the server."""
    top = tmp_path_factory.mktemp("pki")
    certify(top, "ca", "authority")
    certify(top / "rogue", "ca", "authority")
    certify(top, "server", "server", top, "subjectAltName=IP:127.0.0.1,DNS:localhost")
    certify(top / "alice", "client", "Alice", top)
    certify(top / "bob", "client", "someone", top, "subjectAltName=DNS:bob.example")
    certify(top / "forger", "client", "Alice", top / "rogue")
    (top / "anonymous").mkdir()
    for client in ("alice", "bob", "forger", "anonymous"):
        (top / client / "ca-cert.pem").write_bytes((top / "ca-cert.pem").read_bytes())
    return top


def tls_table(pki, **changes):
    files = {"certificate": "server-cert.pem", "key": "server-key.pem", "client_ca": "ca-cert.pem"} | changes
    return "[tls]\n" + "".join(f'{key} = "{pki / name}"\n' for key, name in files.items())


def policy(pki, folder, for_a="alice"):
    lists = {"a": {"allow_certificates": [for_a]}, "b": {"allow_certificates": "BOB.example"}, "common": {}}
    return tls_table(pki) + "".join(volume(name, folder / name, size=64 * MIB, **keys) for name, keys in lists.items())


@pytest.fixture
def served(daemon, pki, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return daemon(policy(pki, folder), port=port).start()


def secure(served, pki, client, export=""):
    return f"nbds://127.0.0.1:{served.port}/{export}?tls-certificates={pki / client}"


def connect(uri):
    handle = nbd.NBD()
    handle.set_uri_allow_local_file(True)
    handle.connect_uri(uri)
    return handle


def listed(*command):
    return [export["export-name"] for export in json.loads(run(*command, "--list", "--json"))["exports"]]


def test_real_clients_work_over_tls(served, pki, folder):
    data = random.Random(1).randbytes(48 * MIB)
    (folder / "source").write_bytes(data)
    uri = secure(served, pki, "alice", "a")
    assert json.loads(run("nbdinfo", "--json", uri))["TLS"] is True
    run("nbdcopy", "--flush", folder / "source", uri)
    credentials = f"tls-creds-x509,id=tls,endpoint=client,dir={pki / 'alice'}"
    export = f"driver=nbd,host=127.0.0.1,port={served.port},export=a,tls-creds=tls"
    run("qemu-img", "convert", "--object", credentials, "--image-opts", export, folder / "copy")
    assert (folder / "copy").read_bytes() == data + bytes(16 * MIB)
    assert connect(uri).pread(32 * MIB, 5) == data[5 : 32 * MIB + 5]
    wait_until(lambda: served.stat()["volumes"]["a"]["connections"] == 0)


def test_each_client_sees_and_opens_only_its_own_volumes(served, pki):
    assert listed("nbdinfo", secure(served, pki, "alice")) == ["a", "common"]
    assert listed("nbdinfo", secure(served, pki, "bob")) == ["b", "common"]
    assert listed("nbdinfo", f"nbd+unix:///?socket={served.socket}") == ["common"]
    answers = [run("nbdinfo", secure(served, pki, "bob", name), check=False) for name in ("a", "z")]
    assert answers[0].returncode == 1 and answers[0].stderr.replace("export: a", "export: z") == answers[1].stderr


@pytest.mark.parametrize("client", ["forger", "anonymous", None])
def test_a_client_without_a_good_certificate_is_refused(served, pki, client):
    for name in ("a", "common"):
        with pytest.raises(nbd.Error):
            connect(secure(served, pki, client, name) if client else served.uri(name))
    if client:
        wait_until(lambda: "TLS failed" in served.log())
    else:
        assert "common" not in run("nbdinfo", "--list", served.uri(""), check=False).stdout


def test_a_reload_disconnects_whom_it_no_longer_admits(served, pki, folder):
    lost, kept = (connect(secure(served, pki, "alice", name)) for name in ("a", "common"))
    served.reload(policy(pki, folder, for_a="carol"))
    with pytest.raises(nbd.Error):
        lost.pread(1, 0)
    assert kept.pread(1, 0) == b"\0"


def test_a_tls_client_that_stops_reading_delays_nobody(served, pki):
    stalled = connect(secure(served, pki, "alice", "a"))
    for _ in range(8):
        stalled.aio_pread(nbd.Buffer(32 * MIB), 32 * MIB // 2)
    assert connect(secure(served, pki, "bob", "b")).pread(8 * MIB, 0) == bytes(8 * MIB)
    served.stop()


def test_writes_sent_just_before_a_disconnect_land(served, pki, folder):
    served.ask("set", "a", "max=40MB/s")
    handle = connect(secure(served, pki, "alice", "a"))
    for block in range(64):
        handle.aio_pwrite(nbd.Buffer.from_bytearray(bytearray(b"x" * MIB)), block * MIB)
    handle.shutdown()
    wait_until(lambda: served.stat()["volumes"]["a"]["connections"] == 0)
    assert (folder / "a").read_bytes() == b"x" * 64 * MIB


def test_unix_users_open_only_their_own_volumes(daemon, folder):
    users = {"mine": "root", "theirs": [NOBODY]}
    tables = "".join(volume(name, folder / name, size=MIB, allow_users=listed) for name, listed in users.items())
    served = daemon(f'socket-group = "{NOBODY}"\n{tables}').start()
    os.chmod(folder, 0o755)
    command = ["nbdinfo", f"nbd+unix:///?socket={served.socket}"]
    assert listed(*command) == ["mine"]
    assert listed("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *command) == ["theirs"]
    with pytest.raises(nbd.Error):
        served.connect("theirs")


def test_a_barred_client_cannot_linger_halfway_through_a_write(daemon, folder):
    served = daemon(volume("v", folder / "v", size=MIB)).start()
    with wire.Client(served.socket, "v") as client:
        client.sendall(wire.request(wire.WRITE, 0, 4096))
        served.reload(volume("v", folder / "v", allow_users="nobody"))
        assert client.recv(1) == b""


def test_allow_users_covers_the_vhost_user_socket(daemon, folder):
    def table(user):
        return volume("v", folder / "v", size=MIB, vhost_user=str(folder / "vm"), allow_users=user)

    served = daemon(table("root")).start()
    with socket.socket(socket.AF_UNIX) as earlier, socket.socket(socket.AF_UNIX) as later:
        earlier.connect(str(folder / "vm"))
        wait_until(lambda: served.stat()["volumes"]["v"]["connections"] == 1)
        served.reload(table("nobody"))
        later.connect(str(folder / "vm"))
        assert earlier.recv(1) == later.recv(1) == b""


@pytest.mark.parametrize(
    "changes, complaint",
    [
        ({"key": "ca-key.pem"}, "key of that certificate"),
        ({"certificate": "server-key.pem"}, "holds no certificate"),
        ({"client_ca": "missing.pem"}, "No such file"),
    ],
)
def test_bad_tls_files_are_named_and_change_nothing(served, pki, folder, changes, complaint):
    broken = policy(pki, folder).replace(tls_table(pki), tls_table(pki, **changes))
    refusal = served.reload(broken, check=False)
    assert refusal.returncode == 2 and complaint in refusal.stderr and "iofair.toml:" in refusal.stderr
    with pytest.raises(AssertionError, match=complaint):
        served.check()
    assert listed("nbdinfo", secure(served, pki, "alice")) == ["a", "common"]
