"""Key terms by TF-IDF. The fleet and the single-process check both use exactly this."""

import heapq
import math
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from covey.protocol import ConfigError

TERMS_EACH, TERMS_OVERALL = 5, 12
_WORD = re.compile(r"[^\W\d_]{3,40}")
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class Corpus(Struct):
    documents: int
    containing: dict[str, int]  # for each term, how many documents have it


class Findings(Struct):
    documents: dict[str, list[str]]
    corpus: list[str]


def find_documents(folder: Path | None) -> tuple[Path, list[Path]]:
    """The text files under `folder`; by default, the standard library's sources."""
    root = (folder or Path(sysconfig.get_path("stdlib"))).resolve()
    found: list[Path] = []
    for parent, folders, names in os.walk(root):
        folders[:] = [f for f in folders if f[0] != "." and (folder or f not in _NOT_LIBRARY)]
        found += [Path(parent, n) for n in names if n[0] != "." and (folder or n.endswith(".py"))]
    if documents := sorted(filter(_is_text, found)):
        return root, documents
    raise ConfigError(f"{root} holds no readable text files. Name a folder that does.")


def _is_text(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return b"\0" not in file.read(4096)


def read(path: str | Path) -> str:
    return Path(path).read_text(encoding="utf-8", errors="replace")


def count_terms(path: str | Path) -> Counter[str]:
    return Counter(_WORD.findall(read(path).lower()))


def key_terms(counts: Mapping[str, int], corpus: Corpus, most: int = TERMS_EACH) -> list[str]:
    def weight(term: str) -> tuple[float, str]:
        rarity = math.log((1 + corpus.documents) / corpus.containing.get(term, 1))
        return -counts[term] * rarity, term

    return heapq.nsmallest(most, counts, key=weight)


class Totals:
    """What is known of the corpus so far."""

    def __init__(self) -> None:
        self._containing, self._uses = Counter[str](), Counter[str]()
        self._documents = 0

    def add(self, counts: Mapping[str, int]) -> None:
        self._documents += 1
        self._containing.update(counts.keys())
        self._uses.update(counts)

    def corpus(self) -> Corpus:
        return Corpus(self._documents, self._containing)

    def key_terms(self) -> list[str]:
        return key_terms(self._uses, self.corpus(), TERMS_OVERALL)


def analyse(documents: Iterable[Path]) -> Findings:
    """The whole job in one process."""
    totals, counts = Totals(), {str(path): count_terms(path) for path in documents}
    for each in counts.values():
        totals.add(each)
    corpus = totals.corpus()
    return Findings({p: key_terms(c, corpus) for p, c in counts.items()}, totals.key_terms())
