"""Calls that name a handler by its function. test_bridge.py has what mypy makes of them."""

from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from covey.protocol import ConfigError, UnknownMethod
from covey.runtime import Agent, Context


@dataclass
class Item:
    name: str


shop, carts = Agent("shop"), Agent("carts", actor=list[Item])


@shop.handler(name="find")
async def look_up(name: str) -> Item:
    return Item(name)


@shop.handler
def stock() -> Iterator[Item]:
    yield Item("lamp")


@carts.handler
async def add(item: Item, ctx: Context[list[Item]]) -> list[Item]:
    ctx.actor.append(item)
    return ctx.actor


@shop.handler
async def hidden() -> "Unimported":  # noqa: F821
    return 1


@shop.handler(name="one")
@shop.handler(name="other")
async def twice():
    pass


def test_results_are_read_as_the_handler_says_and_mistakes_are_named(start_fleet):
    lamp = Item("lamp")
    with start_fleet(shop, carts) as fleet:
        assert fleet.call(look_up, "lamp") == fleet.call(look_up, payload="lamp") == lamp
        assert fleet.call(look_up, "") == Item("")
        assert list(fleet.stream(stock)) == list(fleet.map(look_up, iter(["lamp"]))) == [lamp]
        assert fleet.gather(look_up, "lamp").answers == {"shop-0": lamp}
        assert fleet.call(add, lamp, key="a") == [lamp]
        assert fleet.submit(add, lamp, key="a").result() == [lamp, lamp]
        assert fleet.call(hidden, returns=int) == 1
        for arguments, words in [
            ((hidden,), "TYPE_CHECKING"),
            ((twice,), "shop.one and shop.other"),
            ((print,), "@agent.handler"),
            ((look_up, "a", "b"), "one payload"),
        ]:
            with pytest.raises(ConfigError, match=words):
                fleet.call(*arguments)
        with pytest.raises(ConfigError, match="no payloads"):
            list(fleet.map(look_up))
        for reach in (fleet.call, fleet.submit, fleet.gather):
            with pytest.raises(UnknownMethod):
                reach("shop")
