"""The `ptree` command, and the one place where errors become messages and exit statuses."""

from __future__ import annotations

import io
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from ptreecli import __version__, kernels
from ptreecli.cli.commands import Commands
from ptreecli.cli.render import terminal
from ptreecli.errors import PtreeError, PtreeWarning, RefusalError

INTERRUPTED = 130
PIPE_CLOSED = 141
_KERNELS = "numpy kernels" if kernels.in_use == "numpy" else f"compiled kernels, {kernels.in_use}"
_COMMANDS = (
    "inspect",
    "merge",
    "convert",
    "diff",
    "validate",
    "log",
    "prune",
    "get",
    "place",
    "cache",
)


class _Ptree(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # Not every terminal speaks UTF-8.
        try:
            with warnings.catch_warnings(), _termination_as_interrupt():
                warnings.simplefilter("default", PtreeWarning)
                warnings.showwarning = lambda text, *_, **__: terminal.complain("warning", text)
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except BrokenPipeError:
            # Python flushes stdout once more as it exits, and would complain then.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(PIPE_CLOSED)
        except KeyboardInterrupt as interrupt:
            terminal.complain("error", "interrupted", " ".join(getattr(interrupt, "__notes__", ())))
            ctx.exit(INTERRUPTED)
        except Exception as error:
            if os.environ.get("PTREE_DEBUG") == "1":
                raise
            ctx.exit(_report(error))


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Batch systems and containers stop a job with SIGTERM, which then ends as after Ctrl-C."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _report(error: Exception) -> int:
    if isinstance(error, PtreeError):
        message, hint = error.message, error.hint
        if isinstance(error, RefusalError):
            message += f" [{error.code}]"
            hint = f"{hint or ''} To go on all the same, add --allow {error.code}.".lstrip()
        where = error.summary.removesuffix(error.message)
        if re.match(r"`[a-z_]+`( |$)", error.file or "") and not os.path.lexists(error.file or ""):
            where = terminal.with_flags(where)  # An option stands where a file would.
        terminal.complain("error", message, hint, where)
        return error.exit_code
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        terminal.complain("error", error.strerror or error, None, where)
    else:
        hint = "This is a bug in ptree. PTREE_DEBUG=1 shows the traceback."
        terminal.complain("error", f"{type(error).__name__}: {error}", hint)
    return PtreeError.exit_code


@click.group(
    "ptree",
    cls=_Ptree,
    commands=Commands("ptreecli.cli.commands", _COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="ptree", message=f"%(prog)s %(version)s ({_KERNELS})")
def main() -> None:
    """Inspect, check, merge and convert model checkpoints.

    CKPT is an Orbax, zarr, safetensors, PyTorch, GGUF, npz or flax checkpoint, a model folder, or a
    folder of steps, on disk or at an s3://, gs:// or hf:// address. `ptree COMMAND --help` has
    examples.

    Exit status: 0 done; 1 the answer is no (damage, a difference, a conflict); 2 the job could not
    be done.
    """
