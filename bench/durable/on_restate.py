"""The work of `roles`, as a Restate endpoint. It imports nothing of covey's runtime."""

import restate

# Restate does less for a service than for a workflow, which also has a key and a state.
steps = restate.Service("steps")


async def _add_one(count: int) -> int:
    return count + 1


@steps.handler()
async def run(ctx: restate.Context, length: int) -> int:
    count = 0
    for _ in range(length):
        count = await ctx.run_typed("step", _add_one, count=count)
    return count


counter = restate.VirtualObject("counter")


@counter.handler()
async def add(ctx: restate.ObjectContext, amount: int) -> int:
    count = (await ctx.get("count", type_hint=int) or 0) + amount
    ctx.set("count", count)
    return count


app = restate.app([steps, counter])
