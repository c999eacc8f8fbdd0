"""Runs many seeds, or replays one: `python -m tests.simulation --help`."""

import argparse
import contextlib
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import msgspec

from tests.simulation.scenario import simulate


def summary(seed):
    outcome = simulate(seed)
    outcome.trace = []
    return outcome


def readable(part):
    """Records and tickets are MessagePack."""
    if isinstance(part, bytes) and part[:1] >= b"\x80":
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(part)
    return part


def report(outcome):
    for violation, works in outcome.violations.items():
        print(f"seed {outcome.seed}: {violation}: {', '.join(works[:4])}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=int, default=10_000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--jobs", type=int, help="how many run at once; by default, one a core")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one seed's whole trace")
    options = parser.parse_args()
    if options.replay is not None:
        outcome = simulate(options.replay)
        for time, *what in outcome.trace:
            print(f"{time:10.6f}", *map(readable, what))
        print("digest", outcome.digest)
        report(outcome)
        return bool(outcome.violations)
    seen, failed = Counter(), 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for outcome in pool.map(summary, range(options.first, options.first + options.seeds)):
            report(outcome)
            seen += outcome.seen
            failed += bool(outcome.violations)
    print(", ".join(f"{name} {count:,}" for name, count in sorted(seen.items())))
    print(f"{failed:,} of {options.seeds:,} seeds failed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
