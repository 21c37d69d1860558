"""The saved results as Markdown tables and a plot."""

import math
import pathlib
import re
import statistics
from collections.abc import Iterable, Sequence

from benchmarks.race import clock, losses, optimizers, records, tasks, trials
from benchmarks.race.optimizers import PEERS

SEEDS = 3
LABELS = {
    "adamw": "AdamW",
    "adamw-long": "long AdamW",
    "muon": "Muon",
    "soap": "SOAP",
    "kfac": "kfac",
}
MISSING = "–"


class Results:
    """What has been measured on one task. Anything else is `None`."""

    def __init__(self, task: str, folder: pathlib.Path) -> None:
        self.label = f"{task} (held out)" if task in tasks.HELD_OUT else task
        self.peers = optimizers.peers(task)
        names = *PEERS, *self.peers, *optimizers.KFACS
        self.entries = {name: trials.read(folder, task, name) for name in names}
        self.clock = records.read(folder / "clock.json").get(task)
        self.ladder = trials.medians(self.entries["kfac"])

    def seeds(self, name: str) -> list[float]:
        return trials.by_horizon(self.entries[name]).get(self.entries[name].get("steps"), [])

    def loss(self, name: str) -> float | None:
        return statistics.median(self.seeds(name)) if self.seeds(name) else None

    def steps_to(self, peer: str) -> float | None:
        target = self.loss(peer)
        return losses.steps_to(target, self.ladder) if target and self.ladder else None

    def seconds(self, name: str, steps: float | None = None) -> float:
        """The time of a run; of the task's length unless `steps` is given."""
        steps = steps or self.entries[name]["steps"]
        return steps * clock.mean_step(self.clock[name], steps)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _losses(task: Results, names: Sequence[str]) -> list[str]:
    """The lowest is in bold. Too few seeds are counted, and † marks an unfinished search."""
    measured = {name: loss for name in names if (loss := task.loss(name)) is not None}
    complete = all(name in measured for name in names if name in (*task.peers, *optimizers.KFACS))

    def cell(name: str) -> str:
        text = f"{measured[name]:#.4g}" if measured[name] < math.inf else "diverged"
        if complete and measured[name] == min(measured.values()):
            text = f"**{text}**"
        if name in task.peers and not task.entries[name].get("searched"):
            text += "†"
        count = len(task.seeds(name))
        return text if count >= SEEDS else f"{text} ({count} of {SEEDS} seeds)"

    return [cell(name) if name in measured else MISSING for name in names]


def _spread(task: Results) -> str:
    """The range over the seeds of the best peer, relative to its median."""
    finished = [peer for peer in PEERS if len(task.seeds(peer)) >= SEEDS]
    if not finished:
        return MISSING
    seeds = task.seeds(min(finished, key=task.loss))
    return f"{(max(seeds) - min(seeds)) / statistics.median(seeds):.1%}"


def _speed_up(task: Results, peer: str) -> str:
    steps = task.steps_to(peer)
    if steps is None:
        return MISSING
    bound = "≥ " if steps == min(task.ladder) else ""
    if steps == math.inf:
        steps, bound, needed = max(task.ladder), "< ", f"over {max(task.ladder)}"
    else:
        needed = f"{steps:.0f}"
    if not task.clock:
        return f"{MISSING} ({needed})"
    return f"{bound}{task.seconds(peer) / task.seconds('kfac', steps):.2f}× ({needed})"


def _step_costs(task: Results) -> list[str]:
    if not task.clock:
        return [MISSING] * 6
    ms = {name: 1e3 * clock.mean_step(entry) for name, entry in task.clock.items()}
    cells = (f"{ms[name]:.2f}" if name in ms else MISSING for name in (*PEERS, "floor", "kfac"))
    return [*cells, f"{ms['kfac'] / ms['floor']:.2f}×"]


def _long_runs(results: dict[str, Results]) -> Iterable[list[str]]:
    for name, size in optimizers.LONG.items():
        task, peer = results[name], "adamw-long"
        loss = _losses(task, [peer])[0].replace("*", "")
        seconds = f"{task.seconds(peer):.1f}" if task.clock and task.loss(peer) else MISSING
        yield [task.label, *map(str, size.values()), loss, seconds, _speed_up(task, peer)]


def tables(folder: pathlib.Path) -> dict[str, str]:
    """Each part of the report, under the name of its place in the manual."""
    results = {name: Results(name, folder) for name in tasks.TASKS}
    every, peers = results.values(), [LABELS[peer] for peer in PEERS]
    with_adamw = [task for task in every if "adamw" in task.peers]
    machines = sorted({task.clock["kfac"]["environment"] for task in every if task.clock})
    return {
        "equal steps": _table(
            ["task", *peers, "kfac", "spread"],
            ([t.label, *_losses(t, (*PEERS, "kfac")), _spread(t)] for t in every),
        ),
        "by the clock": _table(
            ["task", *(f"over {peer}" for peer in peers)],
            ([t.label, *(_speed_up(t, peer) for peer in PEERS)] for t in every),
        ),
        "long run": _table(
            ["task", "AdamW's batch", "steps", "loss", "seconds", "kfac's speed-up"],
            _long_runs(results),
        ),
        "no schedule": _table(
            ["task", "AdamW with its schedule", "kfac with none"],
            ([t.label, *_losses(t, ("adamw", "kfac-unscheduled"))] for t in with_adamw),
        ),
        "step cost": _table(
            ["task", *peers, "floor", "kfac", "kfac over the floor"],
            ([t.label, *_step_costs(t)] for t in every),
        ),
        "machine": f"Timed with {'; '.join(machines)}." if machines else "No step has been timed.",
    }


def fill(page: str, parts: dict[str, str]) -> str:
    """Puts each part between its markers, `<!-- name -->` and `<!-- end -->`."""
    for name, text in parts.items():
        place = re.search(f"<!-- {name} -->\n(.*?)<!-- end -->", page, re.S)
        if not place:
            raise ValueError(f"The page has no place for {name!r}. Add its two markers.")
        page = f"{page[: place.start(1)]}\n{text}\n\n{page[place.end(1) :]}"
    return page


def plot(folder: pathlib.Path) -> None:
    """Draws curves.png: each run's final loss against its time, or its steps until it is timed."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 12), layout="constrained")
    panels = (figure.add_subplot(5, 5, i + 1) for i in range(len(tasks.TASKS)))
    lines = {}
    for name, axes in zip(tasks.TASKS, panels, strict=True):
        task = Results(name, folder)
        for i, (optimizer, label) in enumerate(LABELS.items()):
            if runs := trials.medians(task.entries.get(optimizer, {})):
                x = [task.seconds(optimizer, steps) if task.clock else steps for steps in runs]
                style = "o-" if optimizer == "kfac" else "s+^D"[i]
                (lines[label],) = axes.plot(x, list(runs.values()), style, color=f"C{i}")
        axes.set(title=task.label, xlabel="seconds" if task.clock else "steps")
        axes.set_xlim(left=0)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5))
    figure.supylabel("held-out loss at the end of a run")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(folder / "curves.png", dpi=90)
