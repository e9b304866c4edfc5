"""`foretune run`."""

import argparse

from foretune.autotune.arguments import add_options, command_of
from foretune.autotune.drivers.program.command import become


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, "patch")
    parser.add_argument("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="such as python serve.py")


def run(args: argparse.Namespace) -> int:
    become(command_of(args), args.patch)
