"""The reference for fleet.toml has the keys and the defaults that the code has."""

import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
from msgspec import inspect

from covey.agents.llm.options import AgentOptions, ModelOptions, SupervisorOptions
from covey.agents.memory.service import Options as MemoryOptions
from covey.runtime import FleetConfig, RoleConfig
from covey.topologies import KINDS

DOCS = Path(__file__).parents[1] / "docs"


def rows(page, heading):
    """The cells of each row, in the page's tables whose first column has that heading."""
    tables = re.findall(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", (DOCS / page).read_text(), re.M)
    return [[cell.strip() for cell in row.split("|")[1:]] for row in "".join(tables).splitlines()]


def quoted(text):
    return re.findall("`([^`]+)`", text)


def defaults(kind, prefix=""):
    return {prefix + field.name: field.default for field in inspect.type_info(kind).fields}


def stated(page, heading):
    return {key: row[1] for row in rows(page, heading) for key in quoted(row[0])}


def assert_same(documented, coded):
    assert documented.keys() == coded.keys()
    for key, default in coded.items():
        if isinstance(default, int | float):
            shown = str(default).lower() if isinstance(default, bool) else f"{default:g}"
            assert shown in re.findall(r"[\w.]+", documented[key]), key


def test_each_key_is_listed_with_its_default():
    coded = defaults(FleetConfig) | defaults(RoleConfig, "agents.ROLE.")
    for shape in KINDS.values():
        coded |= defaults(shape, "topology.")
    del coded["agents"]
    coded["metrics"] = None  # true, which stands for the address that is shown
    assert_same(stated("fleets.md", "Key"), coded)


def test_each_topology_is_listed_with_its_keys():
    listed = {quoted(row[0])[0]: set(quoted(row[2])) for row in rows("fleets.md", "`kind`")}
    assert listed == {kind: set(shape.__struct_fields__) for kind, shape in KINDS.items()}


def test_the_ready_made_roles_exist():
    runs = [quoted(row[0])[0] for row in rows("fleets.md", "A ready-made role's `run`")]
    assert len(runs) == 4 and all(map(resolve_name, runs))


@pytest.mark.parametrize(
    ("page", "kind", "shared"),
    [
        ("model-agents.md", AgentOptions, ()),
        ("supervisor.md", SupervisorOptions, ModelOptions.__struct_fields__),
    ],
)
def test_a_roles_page_lists_each_option_with_its_default(page, kind, shared):
    documented = stated(page, r"Option \| Default")
    coded = {k: v for k, v in defaults(kind).items() if k in documented or k not in shared}
    assert_same(documented, coded)


@pytest.mark.parametrize(
    ("page", "kind"), [("model-agents.md", AgentOptions), ("memory.md", MemoryOptions)]
)
def test_a_roles_page_shows_each_key_at_every_depth(page, kind):
    structs, text = structs_in(inspect.type_info(kind)), (DOCS / page).read_text()
    for field in (field.name for struct in structs for field in struct.fields):
        assert re.search(rf"`{field}`|[{{,] {field}[, ]|^(# )?{field} = ", text, re.M), field


def structs_in(kind):
    if isinstance(kind, inspect.StructType):
        yield kind
    inner = [field.type for field in getattr(kind, "fields", ())] + [*getattr(kind, "types", ())]
    inner += [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
    for each in inner:
        yield from structs_in(each)
