"""Markdown as a tree of elements, so that a page never has to treat text as markup."""

import asyncio
import re
from functools import cache
from typing import Annotated

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from msgspec import Meta, Struct

from covey.gateway.context import HttpRequest
from covey.gateway.endpoints import Endpoints

endpoints = Endpoints()

_FOLLOWABLE = re.compile(r"https?://|mailto:", re.IGNORECASE)


class MarkdownText(Struct, forbid_unknown_fields=True):
    text: Annotated[str, Meta(max_length=100_000)]


class MarkdownElement(Struct, omit_defaults=True):
    """`tag` is that of HTML. A link has `href`, a list may have `start`, and a cell `align`."""

    tag: str
    children: "list[MarkdownElement | str]"
    href: str = ""
    start: int = 1
    align: str = ""


@endpoints.add("POST /v1/markdown")
async def parse_markdown(request: HttpRequest, body: MarkdownText) -> MarkdownElement:
    """Parse Markdown. HTML stays text, an image becomes a link, and links lead only to the web."""
    return await asyncio.to_thread(parse, body.text)


def parse(text: str) -> MarkdownElement:
    try:
        return MarkdownElement("div", _inside(SyntaxTreeNode(_parser().parse(text))))
    except RecursionError:  # The parser limits the nesting of everything but emphasis.
        return MarkdownElement("div", [text])


@cache
def _parser() -> MarkdownIt:
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


def _inside(node: SyntaxTreeNode) -> list[MarkdownElement | str]:
    return [part for child in node.children for part in _parts(child)]


def _parts(node: SyntaxTreeNode) -> list[MarkdownElement | str]:
    match node.type:
        case "text":
            return [node.content]
        case "softbreak" | "hardbreak":
            return [MarkdownElement("br", [])]
        case "code_inline":
            return [MarkdownElement("code", [node.content])]
        case "fence" | "code_block":
            return [MarkdownElement("pre", [node.content])]
        case "link" | "image":
            href = str(node.attrs.get("href") or node.attrs.get("src") or "")
            label = _inside(node) or [href]
            return [MarkdownElement("a", label, href)] if _FOLLOWABLE.match(href) else label
    if node.type == "inline" or node.hidden:
        return _inside(node)
    align = str(node.attrs.get("style", "")).removeprefix("text-align:")
    start = int(node.attrs.get("start", 1))
    return [MarkdownElement(node.tag, _inside(node), start=start, align=align)]
