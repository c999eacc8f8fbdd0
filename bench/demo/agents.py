"""The demo's agent."""

from covey.bench.demo import analysis, vote
from covey.consensus import voter
from covey.protocol import decode
from covey.runtime import Agent, Context

reader = Agent("reader")
voter(reader, scorer=vote.check)(vote.locate)


@reader.handler
def count(path: str) -> dict[str, int]:
    return analysis.count_terms(path)


@reader.handler
async def key_terms(path: str, ctx: Context) -> list[str]:
    # This comes from the store, not a broadcast, so that a restarted replica has it too.
    if not hasattr(ctx.state, "corpus"):
        entry = await (await ctx.fleet.store("demo")).get("corpus")
        assert entry
        ctx.state.corpus = decode(entry.value, analysis.Corpus)
    return analysis.key_terms(analysis.count_terms(path), ctx.state.corpus)
