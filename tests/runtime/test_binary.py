"""Finding a nats-server, and fetching one from a local stand-in for its makers' release page."""

import hashlib
import io
import platform
import re
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from covey.protocol import LaunchError
from covey.runtime.bus.connection import OLDEST_SERVER
from covey.runtime.launcher import downloads
from covey.runtime.launcher.binary import find_server
from covey.runtime.launcher.downloads import RELEASE

ROOT = Path(__file__).parents[2]


def program(version):
    return f"#!/bin/sh\necho nats-server: v{version}\n".encode()


def install(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(program(version))
    path.chmod(0o755)
    return path


class ReleasePage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(name := self.path.removeprefix(f"/v{RELEASE}/"))
        self.send_response(200 if name in self.server.files else 404)
        self.end_headers()
        self.wfile.write(self.server.files.get(name, b""))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The release page, as seen from a Linux system that is not Debian and has no server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ReleasePage) as server:
        server.asked, server.files = [], {"SHA256SUMS": b""}
        server.cached = tmp_path / "cache/covey/nats-server"
        for build in ("linux-amd64", "linux-arm64", "darwin-amd64", "darwin-arm64"):
            name, archive = f"nats-server-v{RELEASE}-{build}", io.BytesIO()
            member, body = tarfile.TarInfo(f"{name}/nats-server"), program(f"{RELEASE} {build}")
            member.size = len(body)
            with tarfile.open(fileobj=archive, mode="w:gz") as tar:
                tar.addfile(member, io.BytesIO(body))
            server.files[f"{name}.tar.gz"] = archive.getvalue()
            checksum = hashlib.sha256(archive.getvalue()).hexdigest()
            server.files["SHA256SUMS"] += f"{checksum}  {name}.tar.gz\n".encode()
        monkeypatch.setattr(downloads, "RELEASES", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(platform, "system", lambda: "Linux")
        monkeypatch.setattr(platform, "machine", lambda: "x86_64")
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv("COVEY_NATS_SERVER", raising=False)
        monkeypatch.delenv("COVEY_NO_DOWNLOAD", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("system", "machine", "build"),
    [
        ("Linux", "x86_64", "linux-amd64"),
        ("Linux", "aarch64", "linux-arm64"),
        ("Darwin", "x86_64", "darwin-amd64"),
        ("Darwin", "arm64", "darwin-arm64"),
    ],
)
def test_the_build_for_this_system_is_announced_and_fetched_once(
    page, monkeypatch, capsys, system, machine, build
):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with ThreadPoolExecutor() as pool:
        (found,) = set(pool.map(lambda _: find_server(), range(3)))
    assert build in subprocess.check_output([found], text=True)
    assert page.asked == ["SHA256SUMS", f"nats-server-v{RELEASE}-{build}.tar.gz"]
    assert capsys.readouterr().err.count("COVEY_NO_DOWNLOAD=1 forbids this") == 1


def test_a_cached_server_that_is_too_old_is_replaced_unless_that_is_forbidden(page, monkeypatch):
    install(page.cached, "2.10.27")
    monkeypatch.setenv("COVEY_NO_DOWNLOAD", "1")
    with pytest.raises(LaunchError, match=r"is only 2\.10\.27, and COVEY_NO_DOWNLOAD"):
        find_server()
    assert page.asked == []
    monkeypatch.delenv("COVEY_NO_DOWNLOAD")
    assert find_server() == str(page.cached) and RELEASE in page.cached.read_text()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (f"nats-server-v{RELEASE}-linux-amd64.tar.gz", b"damaged", "not match its published"),
        (f"nats-server-v{RELEASE}-linux-amd64.tar.gz", None, "404"),
        ("SHA256SUMS", b"<html>Sign in to use this network</html>", "checksums list no"),
        ("SHA256SUMS", None, "404"),
    ],
)
def test_a_download_that_cannot_be_checked_is_not_kept(page, file, content, message):
    del page.files[file]
    if content:
        page.files[file] = content
    with pytest.raises(LaunchError, match=rf"(?s){message}.*COVEY_NATS_SERVER"):
        find_server()
    assert [path.name for path in page.cached.parent.iterdir()] == ["lock"]


def test_the_release_is_fetched_when_debians_archive_fails(page, tmp_path, monkeypatch, capsys):
    apt = install(tmp_path / "bin/apt-get", "")
    apt.write_text('#!/bin/sh\n[ "$1" = indextargets ] && echo file:/debian/\n')
    monkeypatch.setattr(downloads, "DEBIAN_KEYRING", apt)
    assert find_server() == str(page.cached)
    assert re.search(r"(?s)Debian's signed archive.*release", capsys.readouterr().err)


def test_a_cache_that_cannot_be_written_is_named(page, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    with pytest.raises(LaunchError, match=r"cannot be saved in .*cache/covey"):
        find_server()


def test_a_server_on_path_is_used_only_if_it_is_new_enough(page, tmp_path, monkeypatch):
    on_path = install(tmp_path / "bin/nats-server", "2.14.0")
    assert find_server() == str(on_path)
    install(on_path, "2.12.8")
    assert find_server() == str(page.cached)
    monkeypatch.setenv("COVEY_NATS_SERVER", str(on_path))
    with pytest.raises(LaunchError, match=r"is only 2\.12\.8.*brew install"):
        find_server()


def test_deployments_run_the_pinned_release_and_ci_runs_the_oldest():
    for file in ("compose.yaml", "kubernetes/nats.yaml"):
        assert f"image: nats:{RELEASE}-alpine" in (ROOT / "deploy" / file).read_text()
    assert "OLDEST_NATS := {}.{}.0\n".format(*OLDEST_SERVER) in (ROOT / "Makefile").read_text()
