"""The command table. A command's module loads only when it runs, so `--help` stays quick."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import click

COMMANDS: dict[str, tuple[str, str]] = {
    "init": ("fleet:init", "Write a working starter."),
    "demo": ("demo:demo", "Analyse real documents while agents fail."),
    "up": ("fleet:up", "Run the fleet in a fleet.toml."),
    "run": ("fleet:run", "Join a running fleet with one agent."),
    "gateway": ("gateway:gateway", "Serve a fleet over HTTP, with the console."),
    "ps": ("fleet:ps", "List the members."),
    "top": ("top:top", "Watch members, rates, queues and events."),
    "tail": ("observe:tail", "Print envelopes as they pass."),
    "inspect": ("observe:inspect", "Show a member's work in hand, with stacks."),
    "events": ("observe:events", "Explain what happened: deaths, reassignments, failures."),
    "doctor": ("observe:doctor", "Check the server, and say what to change."),
    "call": ("fleet:call", "Call a handler."),
    "chat": ("chat:chat", "Talk to a supervisor or a model agent."),
    "topology": ("fleet:topology", "Show who talks to whom."),
    "scale": ("deploy:scale", "Set a role's number of replicas."),
    "restart": ("deploy:restart", "Roll a role onto the code now on disk."),
    "drain": ("deploy:drain", "Let one member finish its work and exit."),
    "backup": ("deploy:backup", "Write a fleet's data to a file."),
    "restore": ("deploy:restore", "Load a backup into an empty server."),
    "runs": ("runs:runs", "Start, list, show, resume or cancel workflow runs."),
    "submit": ("submit:submit", "Store durable tasks: one, or a file of them."),
    "tasks": ("tasks:tasks", "List, retry and cancel durable tasks."),
    "actors": ("actors:actors", "List, read and delete actors."),
    "pause": ("tasks:pause", "Start no more of a role's tasks."),
    "resume": ("tasks:resume", "Let a role's tasks start again."),
    "schedules": ("schedules:schedules", "List, pause and trigger schedules."),
    "decisions": ("decisions:decisions", "Review votes, and report their true answers."),
    "memory": ("memory:memory", "Import, search and export graph memory."),
}

BENCHMARKS: dict[str, tuple[str, str]] = {
    "rpc": ("bench_calls:rpc", "Calls, beside bare nats-py."),
    "gateway": ("bench_gateway:gateway", "HTTP calls, open streams and token delay."),
    "peers": ("bench_calls:peers", "Calls and failover, beside other frameworks."),
    "interfaces": ("bench_calls:interfaces", "Each interface, beside hand-written nats-py."),
    "failover": ("bench_calls:failover", "How soon interrupted work restarts."),
    "chaos": ("bench_chaos:chaos", "Hundreds of faults, and a check that nothing was lost."),
    "soak": ("bench_chaos:soak", "Twenty minutes of work and faults, in which nothing may grow."),
    "footprint": ("bench_calls:footprint", "The cost of idle agents."),
    "start": ("bench_calls:start", "How soon a fleet answers, and its memory."),
    "workflows": ("bench_workflows:workflows", "State graphs and DAGs, beside LangGraph."),
    "checkpointers": ("bench_workflows:checkpointers", "LangGraph on covey, SQLite and Postgres."),
    "tasks": ("bench_tasks:tasks", "Durable tasks, beside Taskiq."),
    "durable": ("bench_durable:durable", "Runs and actors beside Restate, and at scale."),
    "topology": ("bench_topology:topology", "Which topology suits a workload."),
    "debate": ("bench_debate:debate", "Accuracy against cost, by topology."),
    "compare": ("bench_topology:compare", "Two topology runs, side by side."),
    "simulate": ("bench_topology:simulate", "A topology run, at up to 10,000 agents."),
    "supervisor": ("bench_agents:supervisor", "What a hand-off costs, apart from the model."),
    "conversation": ("bench_agents:conversation", "A long thread, beside bare pydantic-ai."),
    "consensus": ("bench_consensus:consensus", "Recorded votes, beside majority voting."),
    "rounds": ("bench_consensus:rounds", "What exchanging evidence adds to a live vote."),
    "memory": ("bench_memory:memory", "Graph search beside NetworkX and Ladybug."),
}


class LazyGroup(click.Group):
    """Commands given as name: ("module:attribute" under covey.cli, one line of help)."""

    def __init__(self, name: str, table: Mapping[str, tuple[str, str]], **options: Any) -> None:
        listed = [click.Command(command, help=summary) for command, (_, summary) in table.items()]
        super().__init__(name, listed, **options)
        self._table = table

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if name and name in self._table:
            command = resolve_name(f"covey.cli.{self._table[name][0]}")
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        from covey.cli import terminal
        from covey.protocol import CoveyError

        terminal.guard()
        ctx.color = True  # Otherwise click would drop some escapes from a pipe, and not show them.
        try:
            return super().invoke(ctx)
        except CoveyError as error:
            raise click.ClickException(str(error)) from error


main = LazyGroup("covey", COMMANDS, help="Run and operate fleets of agents.")
main.add_command(LazyGroup("bench", BENCHMARKS, help="Measure covey, and its peers beside it."))
click.version_option(package_name="covey")(main)
