"""`ptree diff`."""

from __future__ import annotations

import click

from ptreecli.cli.options.command import Command
from ptreecli.cli.options.common import LOCATION, gathered, output_options
from ptreecli.cli.options.reading import pattern_options, step_option
from ptreecli.cli.options.running import cluster_options
from ptreecli.cli.render.diff import print_comparison
from ptreecli.cli.report import report_option, reporter
from ptreecli.ops.diff import diff as operation
from ptreecli.ops.diff.diff import Comparing
from ptreecli.ops.diff.report import to_json
from ptreecli.ops.open import Selection
from ptreecli.ops.resources import Resources


@click.command(cls=Command)
@click.argument("sources", metavar="CKPT CKPT", nargs=2, type=LOCATION)
@click.option("--structure", is_flag=True, help="Compare paths, shapes and dtypes, not values.")
@click.option("--atol", type=float, metavar="X", help="Allow this absolute difference.")
@click.option(
    "--rtol", type=float, metavar="X", help="Allow this difference, relative to the second."
)
@click.option(
    "--dequantize", is_flag=True, help="Compare the weights that quantised ones stand for."
)
@report_option
@click.option("--summary", is_flag=True, help="Show only what changed most, on one screen.")
@step_option
@click.option(
    "--subtree",
    metavar="PATH",
    multiple=True,
    help="Make this part the root. Given twice, it is one for each side, and '' is the root.",
)
@gathered("checks", Comparing)
@pattern_options
@cluster_options
@output_options
def diff(
    sources: tuple[str, str],
    checks: Comparing,
    selection: Selection,
    resources: Resources,
    summary: bool,
    report: str | None,
    as_json: bool,
) -> None:
    """Show how two checkpoints differ, whatever their formats.

    Without a tolerance, values must agree bit for bit. Configs, tokenizers, chat templates and
    zarr attributes count too. Exits with 1 if anything differs.

    \b
    Examples:
      ptree diff run/1000 run/2000
      ptree diff run/ model.safetensors --subtree params --atol 1e-6
      ptree diff base/ tuned/ --summary
      ptree diff base/ adapter/ --report html > diff.html
    """

    show = reporter(report, as_json)
    comparison = operation.diff(sources, checks, selection, resources.executor(sources))
    if show:
        show(" → ".join(sources), to_json(comparison))
    else:
        print_comparison(comparison, checks, summary=summary)
    if not comparison.is_equal:
        raise SystemExit(1)
