"""The places that a nats-server can be fetched from. Each checks what it gets."""

import hashlib
import io
import platform
import shutil
import subprocess
import tarfile
import urllib.request
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path

from covey.protocol import LaunchError

RELEASE = "2.15.1"
RELEASES = "https://github.com/nats-io/nats-server/releases/download"
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
# The servers of Debian 12 and 13 are too old, and this suite's runs on both.
_DEBIAN_SUITE = "forky"
# The releases use Go's names for processors.
_PROCESSORS = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm7", "i686": "386"}
_SILENCE_SECONDS = 30

# A download is given an empty folder, and returns the path of the server that it put there.
Download = Callable[[Path], Path]


def sources() -> dict[str, Download]:
    """The downloads to try in order, by description. Debian's is first because it is signed."""
    found: dict[str, Download] = {}
    if mirror := _debian_mirror():
        found["Debian's signed archive"] = partial(_from_debian, mirror)
    found[f"the NATS project's release {RELEASE}"] = _from_release
    return found


def _debian_mirror() -> str | None:
    if not (DEBIAN_KEYRING.exists() and shutil.which("apt-get")):
        return None
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return next((uri for uri in mirrors if uri.endswith("/debian/")), None)


def _from_debian(mirror: str, folder: Path) -> Path:
    """apt does the download and checks the signature, in a private folder and without root."""

    def run(*command: str) -> None:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise LaunchError(done.stderr.strip())

    (folder / "sources.list").write_text(
        f"deb [signed-by={DEBIAN_KEYRING}] {mirror} {_DEBIAN_SUITE} main\n"
    )
    (folder / "lists" / "partial").mkdir(parents=True)
    private = [
        f"-oDir::Etc::SourceList={folder}/sources.list",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={folder}/lists",
        f"-oDir::Cache={folder}",
        "-oAcquire::Languages=none",
    ]
    run("apt-get", *private, "update")
    run("apt-get", *private, "download", "nats-server")
    run("dpkg", "-x", str(next(folder.glob("nats-server*.deb"))), "unpacked")
    return next(folder.glob("unpacked/usr/*bin/nats-server"))


def _from_release(folder: Path) -> Path:
    processor = _PROCESSORS.get(platform.machine(), platform.machine())
    build = f"nats-server-v{RELEASE}-{platform.system().lower()}-{processor}"
    name = f"{build}.tar.gz"
    listed = map(str.split, _get("SHA256SUMS").decode(errors="replace").splitlines())
    checksum = next((words[0] for words in listed if words[1:] == [name]), None)
    if checksum is None:
        raise LaunchError(f"its checksums list no {name}")
    archive = _get(name)
    if hashlib.sha256(archive).hexdigest() != checksum:
        raise LaunchError(f"{name} does not match its published checksum")
    try:
        # Reading one member by name keeps the archive from choosing where anything is written.
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            program = (tar.extractfile(f"{build}/nats-server") or io.BytesIO()).read()
    except (tarfile.TarError, KeyError):
        raise LaunchError(f"{name} holds no nats-server") from None
    server = folder / "nats-server"
    server.write_bytes(program)
    server.chmod(0o755)
    return server


def _get(name: str) -> bytes:
    url = f"{RELEASES}/v{RELEASE}/{name}"
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as reply:
            return bytes(reply.read())
    except (OSError, HTTPException) as error:
        raise LaunchError(f"{url} gave {error}") from None
