"""Where the bus is, and how to be let in. No message here repeats a secret."""

import base64
import contextlib
import os
import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from msgspec import Struct, structs

from covey.protocol import ConfigError
from covey.protocol.extras import needs

MOST_COPIES = 5  # JetStream's own limit

_URL = re.compile(
    r"(?:(?P<scheme>nats|tls)://)?(?:(?P<secret>[^,/\s]+)@)?"
    r"(?P<address>(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?)/?",
    re.IGNORECASE,
)
_SEED = re.compile(rb"\bSU[A-Z2-7]{56}\b")
_JWT = re.compile(rb"\beyJ[\w-]+\.[\w-]+\.[\w-]+")
_FILES = ("nkey_file", "creds_file", "tls_ca", "tls_cert", "tls_key")


class Access(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A NATS server's address and credentials. Each field has a variable: COVEY_TOKEN and so on.

    Credentials in a URL move to their fields, so they hold for every server and `url` is no secret.

    Args:
        url: One URL, or several with commas between.
        token: The server's authentication token.
        user: A user's name, which needs `password`.
        password: That user's password.
        nkey_file: The path of a file with a user's NKey seed.
        creds_file: The path of a file with a user's JWT and seed.
        tls_ca: The path of the PEM certificate that signed the server's.
        tls_cert: The path of this client's PEM certificate.
        tls_key: The path of that certificate's key, which has no passphrase.
        stream_replicas: How many servers hold each stream, up to 5. With 0, a fleet keeps its
            number, and a new one gets three on a cluster.

    Raises:
        ConfigError: A URL is malformed, only one of `user` and `password` is given, or
            `stream_replicas` is out of range.
    """

    url: str
    token: str = ""
    user: str = ""
    password: str = ""
    nkey_file: str = ""
    creds_file: str = ""
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""
    stream_replicas: int = 0

    def __post_init__(self) -> None:
        # An agent may change its folder, and these files are read again at each reconnection.
        files = {name: getattr(self, name) for name in _FILES}
        paths = {name: str(Path(f).expanduser().absolute()) for name, f in files.items() if f}
        for name, value in (paths | _read_urls(self.url)).items():
            structs.force_setattr(self, name, value)
        if bool(self.user) != bool(self.password):
            raise ConfigError("A user needs a password. Set both COVEY_USER and COVEY_PASSWORD.")
        if not 0 <= self.stream_replicas <= MOST_COPIES:
            raise _bad_copies(self.stream_replicas)

    @classmethod
    def from_environment(cls, url: str) -> "Access":
        """Access to `url`, with the other fields read from their variables.

        Raises:
            ConfigError: The URL or a variable is malformed.
        """
        names = set(cls.__struct_fields__) - {"url"}
        given = {name: os.environ.get(f"COVEY_{name.upper()}", "").strip("\r\n") for name in names}
        copies = given.pop("stream_replicas").strip() or "0"
        if not copies.isdecimal():
            raise _bad_copies(copies)
        return cls(url=url, stream_replicas=int(copies), **given)

    @property
    def secret_url(self) -> str:
        """The URLs with the token, or the user and password, inside."""
        parts = (self.user, self.password) if self.user else (self.token,)
        secret = ":".join(quote(part, safe="") for part in parts)
        return self.url.replace("://", f"://{secret}@") if secret else self.url

    def __repr__(self) -> str:
        return self.url

    def __rich_repr__(self) -> list[Any]:
        return [self.url]

    def options(self) -> dict[str, Any]:
        """Arguments for nats-py's `connect`.

        Raises:
            ConfigError: A file of credentials or certificates cannot be used.
        """
        options: dict[str, Any] = {
            "servers": self.url.split(","),
            "token": self.token or None,
            "user": self.user or None,
            "password": self.password or None,
            "tls": self._tls() if self.tls_ca or self.tls_cert or self.tls_key else None,
        }
        if self.creds_file:
            # Not left to nats-py, which spins for ever on a file with no JWT and misreads CRLF.
            jwt = _renewed(lambda: _find(_JWT, self.creds_file, "COVEY_CREDS_FILE", "JWT"))
            seed = _renewed(lambda: _seed(self.creds_file, "COVEY_CREDS_FILE"))
            options["user_jwt_cb"] = jwt
            options["signature_cb"] = lambda nonce: base64.b64encode(_sign(seed(), nonce))
        elif self.nkey_file:
            options["nkeys_seed_str"] = _seed(self.nkey_file, "COVEY_NKEY_FILE").decode()
        return options

    def _tls(self) -> ssl.SSLContext:
        files = {"COVEY_TLS_CA": self.tls_ca}
        try:
            context = ssl.create_default_context(cafile=self.tls_ca or None)
            if self.tls_cert or self.tls_key:
                files = {"COVEY_TLS_CERT": self.tls_cert, "COVEY_TLS_KEY": self.tls_key}
                # With no password given, an encrypted key would make OpenSSL prompt for one.
                context.load_cert_chain(self.tls_cert, self.tls_key or None, password="")
        except OSError as error:
            raise ConfigError(
                f"{' and '.join(files)} cannot be used: {error.strerror or error}. "
                "Give the path of a PEM file, and a key with no passphrase."
            ) from None
        return context


def _read_urls(text: str) -> dict[str, str]:
    """The fields that a list of URLs gives."""
    urls = [_URL.fullmatch(url.strip()) for url in text.split(",") if url.strip()]
    found = [url for url in urls if url]
    # What follows a comma inside a secret looks like a URL with a secret and no scheme.
    cut = any(url["secret"] and not url["scheme"] for url in found[1:])
    if not urls or len(found) < len(urls) or cut:
        raise ConfigError(
            "The URL must read nats://HOST:PORT or tls://HOST:PORT, with commas between several. "
            "Give secrets in COVEY_TOKEN, or COVEY_USER and COVEY_PASSWORD; in a URL, they need "
            "percent-encoding."
        )
    fields = {"url": ",".join(f"{(u['scheme'] or 'nats').lower()}://{u['address']}" for u in found)}
    if secret := next((url["secret"] for url in found if url["secret"]), None):
        user, colon, password = map(unquote, secret.partition(":"))
        fields |= {
            "token": "" if colon else user,
            "user": user if colon else "",
            "password": password,
        }
    return fields


def _bad_copies(given: object) -> ConfigError:
    return ConfigError(f"The number of stream replicas is {given}. Give 1 to {MOST_COPIES}.")


def _find(pattern: re.Pattern[bytes], path: str, setting: str, what: str) -> bytes:
    # The path is not repeated: the secret itself is often given in its place.
    try:
        found = pattern.search(Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"{setting} cannot be read: {error.strerror}. Give a path.") from None
    if not found:
        raise ConfigError(f"{setting} holds no user {what}. Give the file that `nsc` or `nk` made.")
    return found[0]


def _seed(path: str, setting: str) -> bytes:
    with needs("nkeys"):
        import nkeys  # noqa: F401
    return _find(_SEED, path, setting, "seed")


def _sign(seed: bytes, nonce: str) -> bytes:
    import nkeys

    return bytes(nkeys.from_seed(bytearray(seed)).sign(nonce.encode()))


def _renewed(read: Callable[[], bytes]) -> Callable[[], bytes]:
    """Reads now, and again at each use, since credentials expire and their file is replaced."""
    last = read()

    def latest() -> bytes:
        nonlocal last
        with contextlib.suppress(ConfigError):
            last = read()
        return last

    return latest
