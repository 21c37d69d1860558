"""The command-line arguments that join several processes into one JAX program."""

import argparse

import jax


def add_process_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0)


def join_processes(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if args.processes > 1:
        if not args.coordinator:
            parser.error("several --processes need a --coordinator")
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
