"""Prints docs/cli.md from the commands themselves. `make reference` saves it."""

import inspect
from collections.abc import Iterator

import click

from covey.cli.main import main

SHARED = ("--url", "--fleet", "--json")
INTRODUCTION = """\
# Commands

<!-- Written by `make reference`. -->

`covey COMMAND --help` prints the same. These options mean the same wherever they appear:

| Option | |
|---|---|
| `--url` | The NATS server, or several with commas between. Default: `COVEY_URL`, or else the fleet that is up in this folder. |
| `--fleet` | The fleet's name, if the server has several. Default: `COVEY_FLEET`. |
| `--json` | Print JSON. |"""  # noqa: E501


def leaves(parent: click.Context) -> Iterator[click.Context]:
    """The context of each command that is not a group."""
    group = parent.command
    if not isinstance(group, click.Group):
        yield parent
        return
    for name in group.commands:
        _, command, _ = group.resolve_command(parent, [name])
        yield from leaves(click.Context(command, parent, name))


def section(ctx: click.Context) -> str:
    command = ctx.command
    options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    shared = [f"[{name}]" for name in SHARED if any(name in o.opts for o in options)]
    rows = [o.get_help_record(ctx) for o in options if o.opts[0] not in SHARED]
    usage = [ctx.command_path, *command.collect_usage_pieces(ctx)[1:], *shared]
    parts = [f"### `{' '.join(usage)}`", inspect.cleandoc(command.help).replace("\b\n", "")]
    if rows:
        cells = (f"| `{_cell(name)}` | {_cell(meaning)} |" for name, meaning in rows)
        parts.append("\n".join(["| Option | |", "|---|---|", *cells]))
    return "\n\n".join(parts)


def _cell(text: str) -> str:
    return " ".join(text.split()).replace(" RANGE", "").replace("|", r"\|")


if __name__ == "__main__":
    print(INTRODUCTION, *map(section, leaves(click.Context(main, info_name="covey"))), sep="\n\n")
