"""Writes docs/api/ from the docstrings of the public names. `make reference` runs it.

Griffe reads the source without importing it, so the pages are the same on every version of Python.
"""

import functools
import re
import textwrap
import tomllib
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs/api"
PUBLIC = {
    package: names.split()
    for package, names in tomllib.loads((ROOT / "tests/public_names.toml").read_text()).items()
}
# Methods that other parts of covey call. Listing them would promise them to users' programs.
_SAVER = """append last read purge expiring relist relist_later admission until_changed now time_of
    process count new_token driving stop is_lost"""
INTERNAL = {
    "Fleet": "connection commands event_log deliver",
    "InMemorySaver": _SAVER,
    "JetStreamSaver": f"{_SAVER} log follow standing",
    "Runtime": """check_open key_for subgraph_frame is_resumable interrupt wait retry_key
        finish_back_off call raise_unseen recall remember call_within start""",
}
NOTICE = "<!-- Written by `make reference`. -->"
SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises):\n((?: +.*\n|\n(?= ))+)", re.MULTILINE
)
VARIADIC = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


@functools.cache
def source() -> griffe.Module:
    """The code folders, joined into the package `covey` as they are when installed."""
    modules, lines = griffe.ModulesCollection(), griffe.LinesCollection()
    shared = {"modules_collection": modules, "lines_collection": lines}
    covey = griffe.Module("covey", **shared)
    modules.set_member("covey", covey)

    def read(path: Path, parent: griffe.Module) -> None:
        file = path / "__init__.py" if path.is_dir() else path
        code = file.read_text() if file.exists() else ""
        lines[file] = code.splitlines()
        module = griffe.visit(path.stem, file, code, parent=parent, **shared)
        parent.set_member(path.stem, module)
        for child in sorted(path.iterdir()) if path.is_dir() else ():
            if child != file and (child.suffix == ".py" or any(child.glob("*.py"))):
                read(child, module)

    for marker in sorted(ROOT.glob("*/py.typed")):
        read(marker.parent, covey)
    return covey


def find(package: str, name: str) -> griffe.Object:
    found = source()[package.removeprefix("covey.")].members[name]
    if not found.is_alias and found.is_module:  # The name is also that of the file that defines it.
        found = found.members[name]
    return found.final_target if found.is_alias else found


def members(owner: griffe.Object) -> dict[str, griffe.Object]:
    """A class's public members, with those that it inherits from other covey classes."""
    found = {}
    for base in [*reversed(owner.mro()), owner] if owner.is_class else []:
        found |= {name: m for name, m in base.members.items() if not name.startswith("_")}
    return found


def methods(owner: griffe.Object) -> list[griffe.Object]:
    return [m for m in members(owner).values() if m.is_function or "property" in m.labels]


def parameters(item: griffe.Object) -> list[griffe.Parameter]:
    """What a function or a class's constructor takes."""
    function = item.all_members.get("__init__") if item.is_class else item
    if function is None or not function.is_function:
        return []
    return [p for p in function.parameters if p.name not in ("self", "cls")]


def documented(item: griffe.Object) -> griffe.Object:
    """The object, or if it has no docstring, the nearest method that it overrides which has."""
    bases = item.parent.mro() if item.parent.is_class else []
    candidates = (item, *(base.members.get(item.name) for base in bases))
    return next((found for found in candidates if found is not None and found.docstring), item)


def docstring(item: griffe.Object) -> str:
    """An object's docstring. A class's is followed by its constructor's."""
    parts = [documented(item), item.members.get("__init__")]
    return "\n\n".join(part.docstring.value for part in parts if part and part.docstring)


def signature(item: griffe.Object) -> str:
    if item.is_attribute:
        return field(item)
    words, starred = [], False
    for parameter in parameters(item):
        stars = VARIADIC.get(parameter.kind, "")
        if parameter.kind is griffe.ParameterKind.keyword_only and not starred:
            words.append("*")
        starred = starred or bool(stars) or parameter.kind is griffe.ParameterKind.keyword_only
        default = None if stars else parameter.default
        words.append(declaration(stars + parameter.name, parameter.annotation, default))
    if item.is_function:
        start = f"{'async ' * ('async' in item.labels)}def {item.name}"
        return bracketed(start, words, f" -> {item.returns}" if item.returns else "")
    bases = ", ".join(map(str, item.bases))
    lines = [f"class {item.name}({bases})" if bases else f"class {item.name}"]
    if words:
        lines += bracketed("def __init__", words, "").splitlines()
    else:
        lines += [field(member) for member in members(item).values() if is_field(member)]
    return "\n    ".join([lines[0] + ":" * (len(lines) > 1), *lines[1:]])


def is_field(member: griffe.Object) -> bool:
    """Whether the class's body declares it, as opposed to a method that assigns it."""
    if not member.is_attribute or "property" in member.labels or member.annotation is None:
        return False
    return not member.source.startswith("self.")


def field(item: griffe.Object) -> str:
    value = item.value if len(str(item.value)) <= 200 else "..."
    return declaration(item.name, item.annotation, value)


def declaration(name: str, annotation: object, value: object) -> str:
    return name + (f": {annotation}" if annotation else "") + (f" = {value}" if value else "")


def bracketed(start: str, words: list[str], end: str) -> str:
    line = f"{start}({', '.join(words)}){end}"
    return line if len(line) <= 96 else f"{start}(\n    " + ",\n    ".join(words) + f",\n){end}"


def markdown(text: str) -> str:
    """Turns a docstring's Google-style sections into lists."""

    def as_list(section: re.Match[str]) -> str:
        title, body = section[1], textwrap.dedent(section[2]).strip()
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
        if title in ("Returns", "Yields"):
            return f"**{title}:** {' '.join(entries)}\n"
        items = (re.sub(r"^([\w.*, ]+):", r"`\1`:", entry) for entry in entries)
        return f"**{title}:**\n\n" + "".join(f"- {item}\n" for item in items)

    return SECTION.sub(as_list, text + "\n").strip()


def entry(heading: str, item: griffe.Object) -> str:
    parts = [heading, f"```text\n{signature(item)}\n```", markdown(docstring(item))]
    return "\n\n".join(filter(None, parts))


def page(package: str) -> Iterator[str]:
    yield f"# `{package}`\n\n{NOTICE}"
    yield ", ".join(f"[`{name}`](#{name.lower()})" for name in PUBLIC[package])
    for name in PUBLIC[package]:
        item = find(package, name)
        yield entry(f"## `{name}`", item)
        for method in methods(item):
            if method.name not in INTERNAL.get(name, "").split():
                yield entry(f"### `{name}.{method.name}`", method)
        # A blocking method is made from an async one by a call, such as `call = wrap(Fleet.call)`.
        for member in members(item).values():
            made = member.is_attribute and re.match(r"\w+\(([A-Z]\w*\.\w+)\)$", str(member.value))
            if made:
                yield f"### `{name}.{member.name}`\n\nThe blocking form of `{made[1]}`."


def pages() -> dict[str, str]:
    """The text of each page, by its file's name."""
    links = "".join(f"- [`{package}`]({package}.md)\n" for package in PUBLIC)
    index = f"# Python API\n\n{NOTICE}\n\nEach page lists one package's public names.\n\n{links}"
    return {"README.md": index} | {f"{p}.md": "\n\n".join(page(p)) + "\n" for p in PUBLIC}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
