"""Where the bus is, and how to be let in."""

import os
import re
import ssl
from typing import Any

from msgspec import Struct, structs

from covey.protocol import ConfigError

_USER_INFO = re.compile(r"(^|//)[^/]*@")


class Access(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One URL, or several with commas between. Each field has a variable: COVEY_TOKEN and so on."""

    url: str
    token: str = ""
    user: str = ""
    password: str = ""
    nkey_file: str = ""
    creds_file: str = ""
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""

    @classmethod
    def from_environment(cls, url: str) -> "Access":
        given = {
            name: os.environ.get(f"COVEY_{name.upper()}", "") for name in cls.__struct_fields__
        }
        return structs.replace(cls(**given), url=url)

    @property
    def urls(self) -> list[str]:
        return [url.strip() for url in self.url.split(",") if url.strip()]

    @property
    def secret_url(self) -> str:
        """The URL with the token in it, for other NATS clients."""
        return self.url.replace("//", f"//{self.token}@") if self.token else self.url

    def __repr__(self) -> str:
        """The URLs without their credentials, so that an Access is safe to print."""
        return ", ".join(_USER_INFO.sub(r"\1", url) for url in self.urls)

    def options(self) -> dict[str, Any]:
        """Arguments for nats-py."""
        return {
            "servers": self.urls,
            "token": self.token or None,
            "user": self.user or None,
            "password": self.password or None,
            "nkeys_seed": self.nkey_file or None,
            "user_credentials": self.creds_file or None,
            "tls": self._tls() if self.tls_ca or self.tls_cert else None,
        }

    def _tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.tls_ca or None)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key or None)
        except OSError as error:
            raise ConfigError(
                f"The TLS files cannot be used: {error}. "
                "Check COVEY_TLS_CA, COVEY_TLS_CERT and COVEY_TLS_KEY."
            ) from error
        return context
