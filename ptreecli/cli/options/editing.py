"""The options that edit a tree on its way."""

from __future__ import annotations

import click

from ptreecli.cli.options.common import LOCATION, bundle, gathered
from ptreecli.ops.convert.editing import Edits

editing_options = bundle(
    click.option(
        "--dequantize",
        is_flag=True,
        help="First turn the quantised weights of each input into floats.",
    ),
    click.option(
        "--recipe",
        type=LOCATION,
        metavar="FILE.toml",
        multiple=True,
        help="Run the edits in these files, in order, before those of the options below.",
    ),
    click.option("--reverse", is_flag=True, help="Undo the recipe, from its last step back."),
    click.option(
        "--rename",
        metavar="FROM=TO",
        multiple=True,
        help="Move what matches, as in 'h.{i}=layers.{i}' or 'model='.",
    ),
    click.option(
        "--cast",
        metavar="[PATTERN=]DTYPE",
        multiple=True,
        help="Cast the weights or, with a pattern, all that matches. Later rules win.",
    ),
    click.option(
        "--slice",
        metavar="PATTERN=SLICES",
        multiple=True,
        help="Keep a part of each matching array, as in '**.embedding=:32000'.",
    ),
    click.option(
        "--pad",
        metavar="PATTERN=SHAPE[:zeros|mean]",
        multiple=True,
        help="Grow each matching array, as in '**.embedding=50304,-:mean'.",
    ),
    click.option(
        "--set",
        metavar="PATH=VALUE[:TAG]",
        multiple=True,
        help="Replace or add a scalar or a string, as in step=0 or lr=1e-3:f32.",
    ),
    click.option(
        "--like",
        type=LOCATION,
        metavar="CKPT",
        help="Take this checkpoint's containers, and insist on its shapes and dtypes.",
    ),
    gathered("edits", Edits),
)
