"""`foretune run`."""

import argparse

from foretune.autotune.arguments import add_options, command_of
from foretune.autotune.drivers.program.command import become
from foretune.autotune.drivers.program.reporting import run_and_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "patch")
    parser.add_argument("--report", action="store_true", help="end with a table, on stderr, of what ran each call")
    parser.add_argument("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="such as python serve.py")


def run(args: argparse.Namespace) -> int:
    return (run_and_report if args.report else become)(command_of(args), args.patch)
