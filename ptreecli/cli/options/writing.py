"""The options that say how to write: all that `convert` and `merge` have in common."""

from __future__ import annotations

import click

from ptreecli.cli.options.common import (
    LOCATION,
    allow_option,
    bundle,
    force_option,
    gathered,
    output_options,
    size,
)
from ptreecli.cli.options.editing import editing_options
from ptreecli.cli.options.reading import reading_options
from ptreecli.cli.options.running import cluster_options
from ptreecli.cli.options.sharding import sharding_options
from ptreecli.formats.detect.table import WRITABLE
from ptreecli.ops.convert.convert import Conversion
from ptreecli.ops.write.write import COMPRESSIONS, Output

writing_options = bundle(
    click.option(
        "--to",
        "format",
        type=click.Choice(sorted(WRITABLE)),
        help="The format, if not the suffix's.",
    ),
    force_option,
    allow_option,
    click.option("--dry-run", "-n", is_flag=True, help="Show the plan, and write nothing."),
    click.option(
        "--carry",
        metavar="PATTERN",
        multiple=True,
        help="Also bring these files of the input along, though no loader reads them.",
    ),
    reading_options,
    editing_options,
    click.option(
        "--quantize",
        metavar="SCHEME",
        help="Round the linear layers to fp8, fp8-block, int8, int4, mxfp4 or nvfp4; "
        "in GGUF, to q8_0, q4_0, q4_k_m, q5_k_m or q6_k.",
    ),
    click.option(
        "--quantize-like",
        type=LOCATION,
        metavar="CKPT",
        help="Quantise with this model's scheme, layout and choice of layers.",
    ),
    click.option(
        "--link", is_flag=True, help="Reuse chunk files: hard links, or copies within a bucket."
    ),
    click.option(
        "--compress",
        type=click.Choice(COMPRESSIONS),
        help="By default, stored chunks stay as they are and new ones are not compressed.",
    ),
    click.option("--chunk-size", type=size, metavar="SIZE", help="Cut new chunks of this size."),
    click.option(
        "--max-shard-size", type=size, metavar="SIZE", help="Split the weights into such files."
    ),
    click.option(
        "--config",
        metavar="KEY=VALUE",
        multiple=True,
        help="Edit the model's config, as in num_hidden_layers=2. KEY= removes a key.",
    ),
    click.option(
        "--config-from",
        type=LOCATION,
        metavar="FOLDER",
        help="Take the config and the tokenizer from this model folder.",
    ),
    sharding_options,
    click.option(
        "--keep-sharding",
        is_flag=True,
        help="For Orbax: write JAX arrays, with their shardings and key types.",
    ),
    click.option("--resume", is_flag=True, help="Go on from where an interrupted run stopped."),
    cluster_options,
    output_options,
    gathered("output", Output),
    gathered("request", Conversion),
)
