"""Images and documents that come with a question. A thread stores each once, beside its log."""

import contextlib
import hashlib
import mimetypes
import os
import re
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from covey.protocol import (
    Conflict,
    InvalidPayload,
    LimitExceeded,
    StorageFull,
    key_token,
)
from covey.protocol.limits import MIB
from covey.runtime import Fleet, Store
from covey.workflows import ThreadTaken

MAX_ATTACHED, MAX_ATTACHMENTS = 10 * MIB, 20  # for one question

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
_ID = re.compile(r"[0-9a-f]{32}")
_LONGEST_NAME = 255


class Attachment(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A PNG, JPEG, GIF or WebP image, a PDF, or a text in UTF-8. Give its `name` and `data`.

    Attributes:
        name: What the model is told that it is called.
        data: Its bytes, which JSON carries as base64. A thread's copy has none.
        media_type: Found from the data.
        id: A digest of the data. In place of them, it names a file that the thread already has.
        size: The length of the data.

    Raises:
        InvalidPayload: It is empty or of another kind, or its name is too long.
    """

    name: str
    data: bytes = b""
    media_type: str = ""
    id: str = ""
    size: int = 0

    def __post_init__(self) -> None:
        if (
            len(self.name) > _LONGEST_NAME
            or self.name.encode(errors="replace").decode() != self.name
        ):
            raise InvalidPayload(f"{self.name!r:.80} is too long or not Unicode. Rename the file.")
        if self.data:
            force_setattr(self, "media_type", _media_type(self.name, self.data))
            force_setattr(self, "id", hashlib.sha256(self.data).hexdigest()[:32])
            force_setattr(self, "size", len(self.data))
        elif not _ID.fullmatch(self.id):
            raise InvalidPayload(f"The attachment {self.name!r} is empty. Give its `data`.")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Attachment":
        """Read the file at `path`. Raises LimitExceeded if it is over 10 MiB."""
        file = Path(path).expanduser()
        check_size(file.stat().st_size)
        return cls(file.name, file.read_bytes())

    @property
    def is_text(self) -> bool:
        """Whether it is neither an image nor a PDF."""
        return self.media_type not in _SIGNATURES


def _media_type(name: str, data: bytes) -> str:
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data):
            return media_type
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in data.decode():
            guess = mimetypes.guess_type(name)[0] or ""
            return guess if guess.startswith("text/") else "text/plain"
    raise InvalidPayload(
        f"{name!r} is not a PNG, JPEG, GIF or WebP image, a PDF, or text in UTF-8. "
        "Save it as one of those."
    )


def check_size(size: int) -> None:
    if size > MAX_ATTACHED:
        what, remedy = "The size of a question's attachments", "Send fewer or smaller files."
        raise LimitExceeded(what, size=size, limit=MAX_ATTACHED, remedy=remedy)


def without_data(attachments: Sequence[Attachment]) -> list[Attachment]:
    return [replace(attachment, data=b"") for attachment in attachments]


async def _threads(fleet: Fleet) -> Store:
    return await fleet.stores.open("threads", history=True)


@contextlib.asynccontextmanager
async def storing(
    fleet: Fleet, thread: str, attachments: Sequence[Attachment]
) -> AsyncIterator[None]:
    """Store the data for a question that the block starts. If it is refused, they are erased."""
    added = []
    try:
        for attachment in attachments:
            store, key = await _threads(fleet), f"{key_token(thread)}.{attachment.id}"
            if attachment.data and not await store.written_since(key, 0):
                await fleet.budgets.admit("threads", attachment.size)
                with contextlib.suppress(Conflict):
                    await store.put(key, attachment.data, expect=0)
                    added.append(key)
        yield
    except (ThreadTaken, StorageFull):  # After any other error, the question may be stored.
        for key in added:
            await store.purge(key)
        raise


async def load_attachment(fleet: Fleet, thread: str, id: str, name: str = "") -> Attachment | None:
    """Return the attachment `id` of `thread` on `fleet` with its data and `name`, or else None."""
    key = f"{key_token(thread)}.{id}"
    entry = await (await _threads(fleet)).get(key) if _ID.fullmatch(id) else None
    return Attachment(name, entry.value) if entry else None
