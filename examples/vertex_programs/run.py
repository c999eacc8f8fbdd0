"""Ranks a random graph and finds its shortest paths on three replicas: python run.py"""

import asyncio
import random
from pathlib import Path

from programs import PageRank, ShortestPaths

from covey.runtime import launch
from covey.workflows import run_vertices_on, vertex_agent

vertices = vertex_agent("vertices", PageRank, ShortestPaths)


async def main() -> None:
    pick = random.Random(1).randrange
    pairs = {(pick(1000), pick(1000)) for _ in range(5000)}
    roads = [(source, target, 1 + pick(9)) for source, target in sorted(pairs)]
    async with launch(Path(__file__).parent) as fleet:
        ranks = await run_vertices_on(fleet, "vertices", PageRank, pairs)
        top = max(ranks, key=ranks.__getitem__)
        print(f"Vertex {top} ranks highest, at {ranks[top]:.5f}.")
        distances = await run_vertices_on(fleet, "vertices", ShortestPaths, roads, parameters=0)
        print(f"It is {distances[top]:g} from vertex 0.")


if __name__ == "__main__":
    asyncio.run(main())
