"""Usage: python send.py FILE... Sending a contract again does not review it again."""

import sys
from pathlib import Path

from covey.runtime import connect

with connect() as fleet:
    for path in map(Path, sys.argv[1:]):
        contract = {"name": path.stem, "text": path.read_text(encoding="utf-8-sig")}
        task = fleet.submit("clerk", "open_case", contract, id=path.stem)
        print(f"stored {task.id}")
