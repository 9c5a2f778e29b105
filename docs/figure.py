"""Fit the moons and draw the README's figure: python docs/figure.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure

import cnf

DOCS = Path(__file__).parent
LIMITS = [(-2.0, 2.0), (-1.3, 1.3)]

with TemporaryDirectory() as folder:
    flow = cnf.train(DOCS.parent / "cnf" / "configs" / "moons.yaml", out=folder).flow

figure = Figure(figsize=(9, 2.1), layout="constrained")
axes = figure.subplots(1, 3)
cnf.plots.trajectories(flow, 250, limits=LIMITS, ax=axes[0])
cnf.plots.density(flow, limits=LIMITS, resolution=120, ax=axes[1])
cnf.plots.prob_laplacian(flow, limits=LIMITS, resolution=120, ax=axes[2])
for ax in axes:
    ax.set(xticks=[], yticks=[], xlabel="", ylabel="")
figure.savefig(DOCS / "moons.png", dpi=100)
