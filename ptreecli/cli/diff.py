"""`ptree diff`."""

import click


@click.command()
def diff() -> None:
    """Not built yet."""
    raise click.UsageError("not built yet")
