"""A run and its figures in words."""

from pathlib import Path
from typing import Any

from cnf.errors import counted, listing
from cnf.experiment.folder import Manifest
from cnf.experiment.solution import describe_solution


def held_out_score(metrics: dict[str, Any]) -> dict[str, Any] | None:
    """Return the figure that stands for a run: its solution's errors, or its held-out score."""
    if metrics.get("solution"):
        return dict(metrics["solution"])
    noise = {"dequantized": metrics["dequantized"]} if metrics.get("dequantized") else {}
    for split in ("test", "validation"):
        if metrics.get(split):
            return {**metrics[split], "split": split, **noise}
    return None


def describe_score(score: dict[str, Any]) -> str:
    if "mean_log_prob" not in score:
        return describe_solution(score)
    if score["mean_log_prob"] is None:
        return "No row has a result."
    kind = ["dequantised" if score.get("dequantized") else "", score.get("split"), "row"]
    rows = counted(score["rows"], " ".join(filter(None, kind)))
    error = "" if score["standard_error"] is None else f" +/- {score['standard_error']:.4f}"
    text = f"Mean log-density over {rows}: {score['mean_log_prob']:.4f}{error}"
    if score.get("gaussian_mean_log_prob") is not None:
        text += f" (a full-covariance Gaussian: {score['gaussian_mean_log_prob']:.4f})"
    return text


def describe_training(metrics: dict[str, Any]) -> list[str]:
    effort = (
        f"Trained for {counted(metrics['steps'], 'step')} in {metrics['seconds']:.0f} s, "
        f"and kept the weights of step {metrics['best_step']:,}."
    )
    score = held_out_score(metrics)
    return [effort] if score is None else [effort, describe_score(score)]


def describe_run(folder: Path, manifest: Manifest, metrics: dict[str, Any]) -> str:
    columns, model = manifest.columns, manifest.model
    given = f", given {listing(columns.context_names)}" if columns.context else ""
    lines = [
        f"Run: {folder}",
        f"Density of {listing(columns.names)}{given}",
        f"Field: {counted(model.blocks, 'block')} with {model.activation} layers of width "
        f"{listing(model.hidden)}, in {manifest.dtype}",
    ]
    return "\n".join(lines + describe_training(metrics))
