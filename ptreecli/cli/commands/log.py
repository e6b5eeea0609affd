"""`ptree log`."""

from __future__ import annotations

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION, output_options
from ptreecli.cli.options.reading import pattern_options, subtree_option
from ptreecli.cli.options.running import cluster_options
from ptreecli.cli.render.log import print_log
from ptreecli.cli.report import report_option, reporter
from ptreecli.ops.log import log as operation
from ptreecli.ops.open import Selection
from ptreecli.ops.resources import Resources


@click.command(cls=Command)
@click.argument("run", type=LOCATION)
@click.option("--quick", is_flag=True, help="Show sizes and metrics, and read no arrays.")
@report_option
@subtree_option
@pattern_options
@cluster_options
@output_options
def log(
    run: str,
    quick: bool,
    report: str | None,
    selection: Selection,
    resources: Resources,
    as_json: bool,
) -> None:
    """Show how a run went, step by step.

    Each step has its size, metrics, weight norm, drift from the step before (relative L2) and count
    of NaNs and infinities. Norm and drift leave out the optimiser's state.

    \b
    Examples:
      ptree log run/
      ptree log run/ --subtree params.encoder
      ptree log s3://team/run --quick
    """
    show = reporter(report, as_json)
    found = operation.log(run, selection, resources.executor([run]), quick=quick)
    if show:
        show(run, found.to_json())
    else:
        print_log(found)
