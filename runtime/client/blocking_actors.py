"""Actors for code with no event loop. Each method is made from its async twin."""

from covey.runtime.core.bridge import Blocking, blocks
from covey.runtime.durable.actors.client import Actors


class BlockingActors(Blocking[Actors]):
    """`Fleet.actors`, with methods that return when they are done."""

    list = blocks(Actors.list)
    page = blocks(Actors.page)
    count = blocks(Actors.count)
    get = blocks(Actors.get)
    delete = blocks(Actors.delete)
