"""`ptree validate`."""

import click


@click.command()
def validate() -> None:
    """Not built yet."""
    raise click.UsageError("not built yet")
