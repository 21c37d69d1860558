"""Turns the race's results into a Markdown table and a figure."""

import math
import pathlib
import statistics
from typing import Any

import numpy as np

from benchmarks.race import heats
from benchmarks.race.records import Record

_TITLES = {
    "autoencoder": "Deep autoencoder, Fashion-MNIST",
    "cnn": "Convolutional classifier, Fashion-MNIST",
    "gru": "Character-level GRU, Python source",
    "transformer": "Character-level transformer, Python source",
}
_STYLES = {
    "adam": {"label": "AdamW, tuned", "color": "#555555"},
    "muon": {"label": "Muon, tuned", "color": "#E69F00"},
    "kfac-jax": {"label": "kfac-jax, tuned", "color": "#009E73"},
    "jaxcurv": {"label": "jaxcurv, defaults", "color": "#0072B2"},
}
_HEADER = """\
| task | target loss | optimizer | batch | seconds to target | range | steps to target \
| speed-up over Adam | best loss | ms per step | compile s | peak MB | of which state MB |
| --- | --: | --- | --: | --: | --: | --: | --: | --: | --: | --: | --: | --: |"""
_NOTES = """\
The target is the best held-out loss of tuned AdamW. It and the times are medians over the seeds,
and the range spans the seeds. The clock excludes compilation and evaluation. Peak memory counts
parameters, optimizer state and the compiled step's temporaries, but not the data set. The
classifier is evaluated with batch statistics, over batches of 500."""


def _reach(result: dict[str, Any], target: float) -> np.ndarray:
    """Seconds and steps to the target, shaped `(2, seeds)`."""
    return np.transpose([curve.reach(target) for curve in heats.curves(result)])


def _number(value: float, digits: int) -> str:
    return f"{value:.{digits}f}" if math.isfinite(value) else "missed"


def table(results: Record) -> str:
    rows, notes = [_HEADER], []
    for task in filter(results.__contains__, _TITLES):
        target = heats.target(results[task]["adam"])
        adam_seconds = statistics.median(_reach(results[task]["adam"], target)[0])
        for optimizer in filter(results[task].__contains__, _STYLES):
            result = results[task][optimizer]
            if "error" in result:
                notes.append(f"- {optimizer} does not run on {task}: `{result['error']}`")
                continue
            notes.append(f"- {optimizer} ran in {result['environment']}.")
            seconds, steps = _reach(result, target)
            median = statistics.median(seconds)
            per_step = statistics.median(c.seconds_per_step for c in heats.curves(result))
            cells = (
                task,
                f"{target:.5g}",
                optimizer,
                str(result["settings"]["batch_size"]),
                _number(median, 1),
                f"{_number(min(seconds), 1)} to {_number(max(seconds), 1)}",
                _number(statistics.median(steps), 0),
                f"{adam_seconds / median:.2f}×" if 0 < median < math.inf else "",
                f"{heats.target(result):.5g}",
                f"{per_step * 1e3:.2f}",
                f"{result['compile_seconds']:.1f}",
                f"{result['peak_bytes'] / 1e6:.1f}",
                f"{result['state_bytes'] / 1e6:.1f}",
            )
            rows.append(f"| {' | '.join(cells)} |")
    return "\n".join([*rows, "", *_costs(results), "", _NOTES, "", *dict.fromkeys(notes), ""])


def _costs(results: Record) -> list[str]:
    """jaxcurv's step and memory beside Adam's, at the same batch size."""
    rows = [
        "| task | jaxcurv's mean step over Adam's, same batch | peak MB "
        "| Adam's peak plus three times the factors, MB |",
        "| --- | --: | --: | --: |",
    ]
    for task in (task for task in _TITLES if "jaxcurv" in results.get(task, {})):
        result = results[task]["jaxcurv"]
        adam = result["adam_on_this_batch"]
        pairs = zip(heats.curves(result), heats.curves(adam), strict=True)
        step = statistics.median(x.seconds_per_step / y.seconds_per_step for x, y in pairs)
        # The state is the factors, their inverses, and one moment to Adam's two.
        factors = (result["state_bytes"] - adam["state_bytes"] / 2) / 2
        rows.append(
            f"| {task} | {step:.2f}× | {result['peak_bytes'] / 1e6:.1f} "
            f"| {(adam['peak_bytes'] + 3 * factors) / 1e6:.1f} |"
        )
    return rows


def plot(results: Record, path: pathlib.Path) -> None:
    """Draws one panel per task, with the seed of median time in bold and the others faint."""
    from matplotlib.figure import Figure

    names = [task for task in _TITLES if task in results]
    columns = min(2, len(names))
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(5.5 * columns, 3.8 * rows), layout="constrained")
    for index, task in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, index)
        target, lowest = heats.target(results[task]["adam"]), math.inf
        for optimizer, style in _STYLES.items():
            if "runs" not in results[task].get(optimizer, {}):
                continue
            curves = heats.curves(results[task][optimizer])
            curves.sort(key=lambda curve: (curve.reach(target), curve.best))
            median = curves[len(curves) // 2]
            for curve in curves:
                axes.plot(curve.seconds[1:], curve.losses[1:], c=style["color"], lw=0.8, alpha=0.3)
                lowest = min(lowest, curve.best)
            seconds = median.reach(target)[0]
            outcome = f"{seconds:.1f} s" if math.isfinite(seconds) else "misses the target"
            label = f"{style['label']}: {outcome}"
            axes.plot(median.seconds[1:], median.losses[1:], c=style["color"], lw=2, label=label)
            axes.plot(seconds, target, "o", c=style["color"])
        axes.axhline(target, c="black", ls=":", lw=1, label="target: AdamW's best loss")
        # Early losses would flatten everything near the target.
        top = heats.curves(results[task]["adam"])[0].losses[1]
        if target < top < math.inf:
            axes.set_ylim(lowest - 0.05 * (top - lowest), top)
        unit = "image" if task in ("autoencoder", "cnn") else "character"
        axes.set(title=_TITLES[task], xlabel="training time (seconds)", xlim=(0, None))
        axes.set_ylabel(f"held-out loss (nats per {unit})")
        axes.legend(title="time to target (lower is better)", loc="upper right", fontsize="small")
    figure.savefig(path, dpi=130)
