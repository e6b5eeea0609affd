"""`ptree validate`."""

from __future__ import annotations

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION, gathered, output_options, verdict_options
from ptreecli.cli.options.reading import reading_options
from ptreecli.cli.options.running import cluster_options
from ptreecli.cli.render.verdicts import finish
from ptreecli.ops.resources import Resources
from ptreecli.ops.validate import validate as validation
from ptreecli.ops.validate.validate import Checks


@click.command(cls=Command)
@click.argument("sources", metavar="CKPT...", nargs=-1, required=True, type=LOCATION)
@click.option("--quick", is_flag=True, help="Check metadata and sizes, and read no values.")
@click.option("--finite", is_flag=True, help="Also fail on NaN and infinity.")
@click.option(
    "--against",
    type=LOCATION,
    metavar="CKPT_OR_JSON",
    help="Require the structure of a checkpoint, or what `inspect --json [--digest]` wrote.",
)
@verdict_options
@reading_options
@gathered("checks", Checks)
@cluster_options
@output_options
def validate(
    sources: tuple[str, ...],
    checks: Checks,
    resources: Resources,
    strict: bool,
    report: str | None,
    as_json: bool,
) -> None:
    """Find damage in checkpoints, or in every step of a run.

    Exits with 1 if there is any: lost, short or altered files, unfinished saves, and metadata that
    does not fit the data.

    \b
    Examples:
      ptree validate run/ --quick
      ptree validate model/ --finite --against model.lock.json
      ptree validate exports/*.safetensors --strict --report github
    """

    verdicts = validation.validate(sources, checks, resources.executor(sources))
    finish(verdicts, strict=strict, report=report, as_json=as_json)
