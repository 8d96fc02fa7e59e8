"""The parser, and what happens to a user's mistake."""

import argparse
import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from jaxrl_course.cli import bench, doctor, finetune, folders, logs, studies, train
from jaxrl_course.cli.arguments import Parser, check_outputs, keep_programs, start_jax
from jaxrl_course.core.errors import InputError, SimulatorError


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="jaxrl", description="Reinforcement learning in JAX, over many seeds.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (train, finetune, studies, folders, bench, doctor, logs):
        module.register(commands)
    return parser


def _warn(message: Any, *_: Any, **__: Any) -> None:
    print(f"jaxrl: warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 1 is a failed simulator, 2 a user's mistake, 130 Ctrl-C and 143 SIGTERM.

    A bug is raised.
    """
    if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # An import or a finaliser can swallow KeyboardInterrupt. Training puts its own in place.
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    # Importing and tracing make many objects and little garbage. Looking for it among them, as
    # the command goes and again as it exits, would take a third of a short run.
    gc.set_threshold(100_000, 50, 100)
    atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.showwarning = _warn
        try:
            args = _parser().parse_args(argv)
            check_outputs(args)
            start_jax()
            if argv is None:  # The process is the command's own.
                keep_programs()
            args.run(args)
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (InputError, OSError, argparse.ArgumentTypeError) as error:
            print(f"jaxrl: error: {error}", file=sys.stderr)
            return 2
        except SimulatorError as error:
            print(f"jaxrl: error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
    return 0
