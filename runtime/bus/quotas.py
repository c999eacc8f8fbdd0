"""What a NATS account allows, how a stream is fitted to it, and the remedy for each limit."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from covey.protocol.limits import MIB

# From NATS 2.15, a stream that names no cap takes only 1,000 consumers.
MOST_CONSUMERS = 1_000_000
# A fleet that uses every feature has about this many streams.
FLEET_STREAMS = 16
# A required `max_bytes` is reserved at once, so each stream takes only a share of the account.
_SHARES = 16
_SHARE_OF_UNLIMITED = 256 * MIB
_IMPOSED = "covey.max_bytes_imposed"

TOO_MANY_CONSUMERS, TOO_MANY_STREAMS = 10026, 10027
REMEDIES = {
    10002: "Let work drain, or raise the account's `max_file`.",
    TOO_MANY_CONSUMERS: "Raise `max_consumers` for the account or the stream.",
    TOO_MANY_STREAMS: "Raise the account's `max_streams`, or delete streams that are not in use.",
    10047: "Let work drain, add storage, or lower the `max_bytes` that other streams reserve.",
    10054: "Remove the stream's `max_msg_size`.",
    10113: "Set the tasks' limit with `covey tasks configure --max-bytes`, or allow any stream.",
    10121: "Raise `max_ack_pending` in the limits of the account or the server.",
    10122: "Raise the account's `disk_max_stream_bytes`.",
    10167: "Write less at once, or raise the server's `max_buffered_msgs` and `max_buffered_size`.",
}


def more_bytes(stream: str) -> str:
    return f"Erase data, or run `nats stream edit '{stream}' --max-bytes SIZE`."


class Quotas(Struct, frozen=True):
    """An account's limits, in which 0 means none, and its use of them."""

    streams: int = 0
    consumers: int = 0  # on each stream
    bytes: int = 0
    stream_bytes: int = 0
    max_bytes_required: bool = False
    used_streams: int = 0
    used_bytes: int = 0
    copies: int = 1  # how many times a stored byte counts

    @classmethod
    def of(cls, account: Mapping[str, Any], copies: int) -> "Quotas":
        """A managed account has a tier for each number of copies, which counts a byte once."""
        tier = account.get("tiers", {}).get(f"R{copies}")
        found = tier or account
        limits = found["limits"]
        return cls(
            streams=max(limits["max_streams"], 0),
            consumers=max(limits["max_consumers"], 0),
            bytes=max(limits["max_storage"], 0),
            stream_bytes=max(limits["storage_max_stream_bytes"], 0),
            max_bytes_required=limits["max_bytes_required"],
            used_streams=found["streams"],
            used_bytes=found["storage"] // (copies if tier else 1),
            copies=1 if tier else copies,
        )

    @property
    def share(self) -> int:
        """The `max_bytes` that a stream gets where one is required."""
        share = self.bytes // self.copies // _SHARES or _SHARE_OF_UNLIMITED
        return min(share, self.stream_bytes or share)

    def fit(self, config: Mapping[str, Any], *, holding: int = 0) -> dict[str, Any]:
        """A stream's settings as this account accepts them, with room for `holding` bytes."""
        fitted = {**config, "max_consumers": self.consumers or MOST_CONSUMERS}
        if _IMPOSED in fitted.get("metadata", ()):  # by the account that it was backed up from
            fitted["metadata"] = {k: v for k, v in fitted["metadata"].items() if k != _IMPOSED}
            fitted |= {"max_bytes": -1, "discard": "old"}
        if (size := fitted.get("max_bytes", 0)) > 0:
            if fitted.get("discard") == "new":
                # The server would drop the oldest messages of a stream that is loaded too full.
                fitted["max_bytes"] = max(size, holding)
            else:
                cap = self.share if self.max_bytes_required else self.stream_bytes
                fitted["max_bytes"] = min(size, max(cap or size, holding))
        elif self.max_bytes_required:
            # By default a full stream drops its oldest messages, which here are accepted work.
            roomy = min(2 * holding, self.stream_bytes or 2 * holding)
            fitted |= {"max_bytes": max(self.share, roomy, holding), "discard": "new"}
            fitted["metadata"] = {**fitted.get("metadata", {}), _IMPOSED: "true"}
        return fitted
