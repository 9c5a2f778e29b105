"""Run the race and the scaling curves, and write their tables and figure into docs/performance.md.

    python -m benchmarks.speed [--device cuda]

It needs the `benchmarks` extra, and on two cores takes about a quarter of an hour.
"""

import argparse
import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks import race, scaling
from benchmarks.cases import CASES
from benchmarks.timing import in_own_process

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def draw(results: race.Results, curves: list[scaling.Curve], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    bars, *panels = figure.subplots(1, 3, width_ratios=(2, 1, 1))
    places = np.arange(len(results))
    for offset, runner, label in ((-0.2, "toolkit", "Compiled"), (0.2, "eager", "Uncompiled")):
        gains = np.array(race.speed_ups(results, runner))
        drawn = bars.bar(places + offset, gains - 1, 0.4, bottom=1, label=label)
        bars.bar_label(drawn, [f"{g:.{int(g < 10)}f}" for g in gains], fontsize="small")
    bars.set_xticks(places, ["\n".join(row) for row in results], fontsize="small")
    bars.set(yscale="log", ylabel="Times faster than the best peer")
    bars.margins(y=0.1)
    bars.legend(frameon=False)
    axes = dict(zip(dict.fromkeys(curve.variable for curve in curves), panels, strict=True))
    for curve in curves:
        ax, label = axes[curve.variable], f"{curve.job}, exponent {curve.exponent:.2f}"
        colour = f"C{2 + race.JOBS.index(curve.job)}"
        ax.loglog(curve.sizes, curve.seconds, "o-", color=colour, label=label)
        ax.set(xlabel=curve.variable, ylabel="Seconds")
        ax.set_xticks(curve.sizes, [f"{size:,}" for size in curve.sizes], fontsize="small")
        ax.xaxis.set_minor_locator(NullLocator())
        ax.legend(frameon=False, loc="lower right", fontsize="small")
    figure.savefig(path, dpi=90)


def with_part(page: str, name: str, text: str) -> str:
    """Replace what stands between the markers of that name, or add them at the page's end."""
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    if start not in page:
        page += f"\n## Measured: {name}\n\n{start}{end}\n"
    between = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    return between.sub(lambda _: f"{start}\n{text}\n{end}", page)


def main(device: str) -> None:
    results = race.race(CASES, device)
    rate = in_own_process(race.product_rate, device)
    curves = in_own_process(scaling.curves, device)
    picture = f"speed-{device}.png"
    draw(results, curves, PAGE.with_name(picture))
    parts = {
        "race": f"![Speed-ups and scaling]({picture})\n\n{race.tables(results, rate)}",
        "scaling": scaling.curves_table(curves),
        "defaults": in_own_process(scaling.defaults_table, device),
    }
    page = PAGE.read_text()
    for name, text in parts.items():
        print(text, end="\n\n")
        page = with_part(page, f"{name} on {device}", text)
    PAGE.write_text(page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    main(parser.parse_args().device)
