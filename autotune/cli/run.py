"""`foretune run`."""

import argparse

from foretune.autotune.arguments import command_of
from foretune.autotune.drivers.program.command import become


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="such as python serve.py")


def run(args: argparse.Namespace) -> int:
    become(command_of(args))
