from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NewType, TypeVar

import jsonschema
import pydantic
import pytest

from covey.protocol import UnknownTarget, decode, encode
from covey.runtime import Agent
from covey.runtime.signatures import Shape, StandIn, json_schema, shape_of, type_of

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
    return type_of(decode(encode(shape_of(kind)), Shape))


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
