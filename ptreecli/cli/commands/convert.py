"""`ptree convert`."""

from __future__ import annotations

import time

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION
from ptreecli.cli.options.writing import writing_options
from ptreecli.cli.render import terminal
from ptreecli.cli.render.written import note_remarks, note_steps, print_converted
from ptreecli.ops.convert import convert as operation
from ptreecli.ops.convert.convert import Conversion


@click.command(cls=Command)
@click.argument("source", metavar="CKPT", type=LOCATION)
@click.argument("target", metavar="OUT", type=LOCATION)
@writing_options
def convert(source: str, target: str, request: Conversion, as_json: bool) -> None:
    """Write a checkpoint in another format, with any edits.

    The format is --to, else the one that the suffix of OUT names, else zarr.

    \b
    Examples:
      ptree convert ckpt/ model.zarr
      ptree convert run/ small/ --to orbax --drop opt_state
      ptree convert run/ model.safetensors --subtree params --cast bf16
      ptree convert hub-model/ flax/ --to orbax --recipe llama.toml
    """

    started = time.monotonic()
    converted = operation.convert(source, target, request)
    note_steps(converted.inputs, request.selection.step)
    note_remarks(converted.written)
    if as_json:
        terminal.print_json(converted.to_json())
    else:
        print_converted(converted, time.monotonic() - started)
