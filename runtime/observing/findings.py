"""The result of one check by `covey doctor`."""

from typing import Literal

from msgspec import Struct

# A store or quota gets a warning once this share of it is used.
NEARLY_FULL = 0.8


class Finding(Struct, frozen=True):
    check: str
    verdict: Literal["ok", "warning", "failure"]
    found: str
    remedy: str = ""
