"""Races kfac, with nothing tuned, against tuned AdamW, Muon and SOAP. Each phase can be resumed."""

import argparse
import pathlib
import sys
from collections.abc import Sequence

import jax

from benchmarks.race import clock, losses, optimizers, report, tasks, tuning
from examples import fashion_mnist

HERE = pathlib.Path(__file__).parent
PEERS = (*optimizers.PEERS, "adamw-long")
GROUPS = {"peers": PEERS, "kfac": optimizers.KFACS, "kfac-scheduled": ("kfac",)}
PHASES = {
    "tune": "search the peers' settings",
    "losses": "train each optimizer, and kfac for several horizons",
    "clock": "time the steps, on an idle machine",
    "report": "print the tables and draw the plot",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    phases = parser.add_subparsers(dest="phase", required=True)
    for name, summary in PHASES.items():
        phase = phases.add_parser(name, help=summary, description=summary)
        add = phase.add_argument
        add("--results", type=pathlib.Path, default=HERE / "results", metavar="FOLDER")
        if name == "report":
            add("--page", type=pathlib.Path, help="a page to fill in: docs/benchmarks.md")
        else:
            add("--tasks", nargs="+", choices=tasks.TASKS, default=tasks.TASKS)
            fashion_mnist.add_data_argument(phase)
        if name == "tune":
            add("--only", nargs="+", choices=PEERS, default=PEERS)
            add("--rate-only", action="store_true", help="a third of the work; the report marks it")
        if name == "losses":
            choices = (*GROUPS, "kfac-unscheduled", *PEERS)
            add("--only", nargs="+", choices=choices, default=("peers", "kfac"))
            add("--seeds", type=int, choices=range(1, report.SEEDS + 1), default=report.SEEDS)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.phase == "report":
        if not args.results.is_dir():
            parser.error(f"{args.results} is not a folder. Run the phase 'losses' first.")
        parts = report.tables(args.results)
        print(*(f"## {name.capitalize()}\n\n{text}" for name, text in parts.items()), sep="\n\n")
        report.plot(args.results)
        if args.page:
            args.page.write_text(report.fill(args.page.read_text("utf-8"), parts), "utf-8")
        return
    for name in args.tasks:
        task = tasks.load(name, args.data)
        if args.phase == "tune":
            for peer in optimizers.peers(name):
                if peer in args.only:
                    tuning.tune(task, peer, args.results, args.rate_only)
        elif args.phase == "losses":
            names = {name for group in args.only for name in GROUPS.get(group, (group,))}
            losses.run(task, names, args.results, args.seeds)
        else:
            clock.run(task, args.results)
        # All tasks' programs together would exceed Linux's limit on memory maps.
        jax.clear_caches()


if __name__ == "__main__":
    try:
        main()
    except fashion_mnist.DataError as problem:
        sys.exit(str(problem))
