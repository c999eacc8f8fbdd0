"""The report's pictures, as SVG."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from covey.bench.lab.results import Cell, Estimate
from covey.bench.lab.summary import Summary, cpu_shares, grouped, summarise
from covey.bench.lab.tables import AIM
from covey.bench.lab.trial import CLIENT
from covey.topologies import Routes
from covey.topologies.routes import Tree

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#1f86c7", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888888")
# Whatever is drawn in this colour takes the colour of the page's text, in either theme.
INK = "#010203"
_MARKERS = "sox^v+D"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919c",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": INK,
    "grid.alpha": 0.12,
    "legend.fontsize": 9,
    "legend.columnspacing": 0.8,
    "legend.frameon": False,
}

Colours = Mapping[str, str]  # by topology


def measured(cells: Sequence[Cell], cores: int, colours: Colours) -> str:
    """One condition at every size: time, envelopes, and the CPU of each process at the largest."""

    def draw(panels: Sequence[Axes]) -> None:
        time, envelopes, cpu = panels
        series = {group[0].trial.topology: group for group in grouped(cells, ["topology"])}
        sizes = sorted({cell.trial.size for cell in cells})
        for name, group in series.items():
            figures = [summarise(cell, cores) for cell in group]
            places = [cell.trial.size for cell in group] if len(sizes) > 1 else None
            _plot(time, name, places, colours, [1000 * f.wall for f in figures], _margins(figures))
            _plot(envelopes, name, places, colours, [f.envelopes for f in figures])
            if group[-1].trial.size != sizes[-1]:
                continue  # its largest trial failed
            shares = cpu_shares(group[-1])
            agents = [share for process, share in shares.items() if process != CLIENT]
            cpu.plot([name] * len(agents), agents, "o", color=colours[name], alpha=0.55, ms=5)
            if (server := figures[-1].server_cpu) is not None:
                cpu.plot([name], [server], "_", color=INK, ms=18)
        for panel in (cpu,) if len(sizes) > 1 else panels:
            panel.grid(visible=False, axis="x")
            panel.tick_params(axis="x", labelrotation=45 * (len(series) > 3))
        time.set_title("Time for a round (ms), 95% intervals")
        envelopes.set_title("Envelopes in a round")
        cpu.set_title(f"CPU: {sizes[-1]} agents (●), server (—)")
        cpu.yaxis.set_major_formatter(PercentFormatter(1))
        cpu.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        cpu.margins(x=0.2)
        cpu.set_ylim(bottom=0)
        if len(sizes) > 1:
            _logarithmic(time, sizes)
            _logarithmic(envelopes, sizes)
            time.legend()

    return picture(draw)


def simulated(estimates: Sequence[Estimate], colours: Colours) -> str:
    """One condition: the simulation beside the real runs, its error, and where it leads."""

    def draw(panels: Sequence[Axes]) -> None:
        here, error, beyond = panels
        for name in dict.fromkeys(each.trial.topology for each in estimates):
            own = [e for e in estimates if e.trial.topology == name and e.simulated]
            real, colour = [e for e in own if e.measured], colours[name]
            for panel, some in ((here, real), (beyond, [e for e in own if not e.measured])):
                times = [1000 * (each.simulated or 0) for each in some]
                panel.plot([e.trial.size for e in some], times, ".--", color=colour, label=name)
            for each in real:
                face = "none" if each.calibrated else colour
                here.plot(each.trial.size, 1000 * (each.measured or 0), "o", color=colour, mfc=face)
                error.plot(each.trial.size, each.error or 0, "o", color=colour, mfc=face)
        sizes = sorted({each.trial.size for each in estimates if each.measured})
        _logarithmic(here, sizes)
        _logarithmic(error, sizes, both=False)
        if larger := sorted({e.trial.size for e in estimates if e.simulated and not e.measured}):
            _logarithmic(beyond, larger)
        beyond.set_visible(bool(larger))
        here.legend()
        here.set_title("Measured (●), simulated (dashed), ms")
        error.axhspan(-AIM, AIM, color="#009e73", alpha=0.08, linewidth=0)
        error.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        error.set_title("Error: calibration (○), held out (●)")
        beyond.set_title("Simulated, a core for each agent, ms")

    return picture(draw)


def positions(routes: Routes) -> dict[str, tuple[float, float]]:
    """Where to draw each member in the unit square: a deep tree in layers, the rest in a circle."""
    members, root = list(routes.members), routes.entry or ""
    if isinstance(routes, Tree) and len(routes.relays) > 1:
        paths = {member: routes.path(root, member) for member in members}
        order = sorted(members, key=lambda member: [members.index(m) for m in paths[member]])
        leaves = [member for member in order if member not in routes.relays]
        depth = max(map(len, paths.values())) - 1
        places = {}
        for member in members:
            under = [index for index, leaf in enumerate(leaves) if member in paths[leaf]]
            across = (under[0] + under[-1]) / 2 / (len(leaves) - 1) if leaves[1:] else 0.5
            places[member] = across, 0.1 + 0.8 * (len(paths[member]) - 1) / depth
        return places
    centre = {members.pop(0): (0.5, 0.5)} if isinstance(routes, Tree) else {}
    angles = {member: math.tau * index / len(members) for index, member in enumerate(members)}
    return centre | {m: ((1 + math.sin(a)) / 2, (1 - math.cos(a)) / 2) for m, a in angles.items()}


def _margins(figures: Sequence[Summary]) -> list[list[float]] | None:
    if not all(math.isfinite(each.wall_high) for each in figures):
        return None
    below = [1000 * (each.wall - each.wall_low) for each in figures]
    return [below, [1000 * (each.wall_high - each.wall) for each in figures]]


def _plot(
    panel: Axes,
    name: str,
    sizes: list[int] | None,
    colours: Colours,
    values: list[float],
    margins: list[list[float]] | None = None,
) -> None:
    """A line across `sizes`, or with only one size a bar."""
    if sizes:
        # Hollow markers of different shapes show through each other where lines coincide.
        marker = _MARKERS[list(colours).index(name) % len(_MARKERS)]
        style: dict[str, Any] = {"color": colours[name], "mfc": "none", "ms": 7, "lw": 1.2}
        panel.errorbar(sizes, values, margins, marker=marker, label=name, **style)
    else:
        panel.bar([name], values, 0.6, yerr=margins, color=colours[name], ecolor=INK, capsize=3)


def _logarithmic(panel: Axes, sizes: Sequence[int], *, both: bool = True) -> None:
    panel.set_xscale("log")
    panel.set_xticks(sizes, [f"{size:,}" for size in sizes])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlabel("agents")
    if both:
        panel.set_yscale("log")
        low, high = panel.get_ylim()
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        panel.yaxis.set_minor_locator(NullLocator())


def picture(draw: Callable[[Sequence[Axes]], None], count: int = 3, height: float = 3) -> str:
    """Each panel is an image of its own, so that a narrow page stacks them and shrinks none."""
    images = []
    with matplotlib.rc_context(_STYLE):
        figures = [Figure(figsize=(3.8, height), layout="constrained") for _ in range(count)]
        draw([figure.subplots() for figure in figures])
        for figure in figures:
            if figure.axes[0].get_visible():
                text, metadata = io.StringIO(), dict.fromkeys(["Date", "Creator", "Type"])
                figure.savefig(text, format="svg", metadata=metadata, transparent=True)
                images.append(text.getvalue()[text.getvalue().index("<svg") :])
    return f'<div class="charts">{"".join(images).replace(INK, "currentColor")}</div>'
