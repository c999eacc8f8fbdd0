import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NewType, TypeVar

import jsonschema
import pydantic
import pytest

from covey.protocol import ConfigError, UnknownTarget, decode, encode
from covey.protocol.signatures import StandIn, TypeShape, json_schema, shape_of, type_of
from covey.runtime import Agent
from covey.runtime.worker.agent import Handler

Url = NewType("Url", str)
T = TypeVar("T")


@dataclass
class Page:
    url: Url
    depth: int = 0


class Author(pydantic.BaseModel):
    name: str


class Book(pydantic.BaseModel):
    author: Author


@dataclass
class Tree:
    children: "list[Tree]"
    book: Book


def travelled(kind):
    return type_of(decode(encode(shape_of(kind)), TypeShape))


async def test_a_replica_describes_its_handlers(start_fleet):
    agent = Agent("crawler")

    @agent.handler
    async def links(page: Page, ctx) -> AsyncIterator[Url]:
        """The links on a page."""
        yield page.url

    @agent.handler
    def count(): ...

    async with start_fleet(agent) as fleet:
        described = await fleet.describe("crawler")
        with pytest.raises(UnknownTarget):
            await fleet.describe("crawlers")
    found = described["links"]
    assert found.doc == "The links on a page."
    assert (type_of(found.takes), type_of(found.returns)) == (Page, Url)
    assert found.fields == {"url": shape_of(Url)}
    assert found.takes_schema["required"] == ["url"]
    assert found.returns_schema == {"type": "string"}
    assert (described["count"].takes, type_of(described["count"].returns)) == (None, Any)


@pytest.mark.parametrize(
    "kind", [int, Url, Book, list[Page], dict[str, Url | None], tuple[int, ...], Literal["a", 1]]
)
def test_a_type_that_is_imported_comes_back_as_itself(kind):
    assert travelled(kind) == travelled(Annotated[kind, "note"]) == kind


def test_a_class_that_is_not_imported_gets_one_stand_in_with_the_same_bases():
    class Blog(Page, Generic[T]): ...

    class Diary(Blog): ...

    assert travelled(Diary) is travelled(Diary) is not Diary
    for base in (travelled(Blog), Page, StandIn):
        assert issubclass(travelled(Diary), base)


def test_a_schema_holds_every_definition_that_it_refers_to():
    leaf = {"children": [], "book": {"author": {"name": "Ada"}}}
    validator = jsonschema.Draft202012Validator(json_schema(Tree))
    assert validator.is_valid({**leaf, "children": [leaf]})
    assert not validator.is_valid({**leaf, "children": [{**leaf, "book": {"author": {}}}]})


def passed_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class Suffix:
    async def __call__(self, path: Path, ctx, /) -> str:
        return path.suffix


async def test_partials_objects_and_decorated_generators_are_handlers(start_fleet):
    def joined(first, middle, path: Path):
        return first + middle + path.name

    async def parts(path: Path):
        yield path.name

    def plain_parts(path: Path):
        yield path.name

    agent = Agent("w")
    agent.handler(functools.partial(joined, "<", middle="-"))
    for function in (Suffix(), passed_on(parts), passed_on(plain_parts)):
        agent.handler(function)
    async with start_fleet(agent) as fleet:
        assert await fleet.call("w", "joined", "a/b.c") == "<-b.c"
        assert await fleet.call("w", "Suffix", Path("a/b.c")) == ".c"
        for method in ("parts", "plain_parts"):
            assert [part async for part in fleet.stream("w", method, "a/b.c")] == ["b.c"]


def test_only_the_annotation_of_the_payload_has_to_be_imported():
    async def go(text: "str", context: "Context") -> "Unknown": ...  # noqa: F821
    async def stuck(text: "Unknown"): ...  # noqa: F821

    handler = Handler("go", go)
    assert handler.payload_type is str and handler.wants_context
    with pytest.raises(ConfigError, match="'Unknown'"):
        _ = Handler("stuck", stuck).bind
