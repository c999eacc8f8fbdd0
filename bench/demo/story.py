"""Runs the demo, and tells it as it happens."""

import asyncio
import os
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from covey.bench.demo import analysis, vote
from covey.bench.demo.analysis import Findings, Totals
from covey.bench.harness import silent
from covey.consensus import decide
from covey.protocol import CoveyError, encode
from covey.runtime import Fleet, FleetConfig, FleetEvent, RoleConfig, launch

READERS = RoleConfig(run="covey.bench.demo.agents:reader", replicas=8, concurrency=4)
_NEWS = {
    "suspect": "{member} has gone silent",
    "dead": "{member} is dead: {cause}",
    "reassigned": "{calls} of {member}'s calls moved to other agents",
    "rejoined": "{member} woke up and rejoined",
}


class Story:
    def __init__(self, documents: list[Path], console: Console) -> None:
        self._paths = [str(path) for path in documents]
        self._console = console
        self._began = monotonic()
        columns = TextColumn("{task.description:18}"), BarColumn(), MofNCompleteColumn()
        self._progress = Progress(*columns, console=console)

    def tell(self, line: str, style: str = "") -> None:
        self._console.print(
            f"{monotonic() - self._began:5.2f} s  {line}", style=style, markup=False
        )

    async def run(self, topology: str) -> Findings:
        config = FleetConfig(name="demo", agents={"reader": READERS})
        with tempfile.TemporaryDirectory(prefix="covey-demo-") as folder:
            async with launch(config, folder=folder, topology=topology, say=silent) as fleet:
                self.tell(
                    f"{len(fleet.members())} agent processes are ready, in a {topology} topology"
                )
                news = asyncio.create_task(self._relay_news(fleet))
                try:
                    with self._progress:
                        findings = await self._analyse(fleet)
                finally:
                    news.cancel()
                if posed := vote.pose(findings.documents):
                    await self._vote(fleet, *posed)
        if findings != analysis.analyse(map(Path, self._paths)):
            raise CoveyError("The fleet's result differs from one process's. Did the files change?")
        self.tell("The result is the same as a single process's.", "bold green")
        return findings

    async def _analyse(self, fleet: Fleet) -> Findings:
        totals = Totals()
        async for counts in self._pass(fleet, "count", "reader-0", signal.SIGKILL):
            totals.add(counts)
        await (await fleet.store("demo")).put("corpus", encode(totals.corpus()))
        terms = [t async for t in self._pass(fleet, "key_terms", "reader-1", signal.SIGSTOP)]
        return Findings(dict(zip(self._paths, terms, strict=True)), totals.key_terms())

    async def _vote(self, fleet: Fleet, question: str, options: list[str]) -> None:
        self.tell(f"A vote: {question}", "bold")
        self.tell(f"Each reader opens one of {len(options)} documents; two invent evidence")
        decision = await decide(fleet, "reader", question, options)
        for number, past in enumerate(decision.rounds if decision.answer else (), 1):
            leader = max(past.shares, key=past.shares.__getitem__)
            self.tell(f"Round {number}: {Path(leader).name} leads, with {past.shares[leader]:.0%}")
        if change := next(decision.changes(), None):
            self.tell(f"{change.after.author} changed minds: {change.after.reason}")
        answer = Path(decision.answer).name if decision.answer else decision.outcome
        self.tell(f"The fleet's answer: {answer}", "bold green")

    async def _pass(
        self, fleet: Fleet, method: str, victim: str, fault: signal.Signals
    ) -> AsyncIterator[Any]:
        """Every document through one handler, with one agent struck a third of the way in."""
        bar = self._progress.add_task(f"reader.{method}", total=len(self._paths))
        struck = fleet.view.members[victim]
        done = 0
        async for result in fleet.map("reader", method, self._paths):
            if done == len(self._paths) // 3:
                what = "Killing" if fault == signal.SIGKILL else "Freezing"
                relays = ", which relays for others" if victim in fleet.routes.relays else ""
                self.tell(f"{what} {victim}{relays} ({fault.name})", "bold red")
                os.kill(struck.pid, fault)
            done += 1
            self._progress.advance(bar)
            yield result
        while fleet.view.holds(struck):
            await fleet.changed()
        if fault == signal.SIGSTOP:
            os.kill(struck.pid, signal.SIGCONT)
            while not fleet.view.members[victim].alive:
                await fleet.changed()
            await asyncio.sleep(0.05)  # The event that reports it takes a moment to arrive.

    async def _relay_news(self, fleet: Fleet) -> None:
        last = ""
        async for event in fleet.events(follow=True):
            # Each of a member's watchers reports its suspicion.
            if (line := _describe(event)) and line != last:
                self.tell(last := line, "yellow")


def _describe(event: FleetEvent) -> str:
    return _NEWS.get(event.kind, "").format_map(event.details)
