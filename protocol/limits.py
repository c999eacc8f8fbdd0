"""The limits that every part of a fleet enforces."""

MIB = 1 << 20

MAX_PAYLOAD = 64 * MIB
MAX_ENVELOPE = MAX_PAYLOAD + MIB
# A payload longer than this travels beside its envelope, and a buffer beside its payload's JSON.
LARGE = 32_000
MAX_NESTING = 200
MAX_NAME = 64
MAX_KEY = 1024
MAX_CALL_DEPTH = 64

# Seconds. Long enough for a model to think, short enough that nothing waits for ever.
DEFAULT_TIMEOUT = 600.0
MAX_REPLICAS = 1000
