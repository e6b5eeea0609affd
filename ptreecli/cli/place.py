"""`ptree place`."""

import click


@click.command()
def place() -> None:
    """Not built yet."""
    raise click.UsageError("not built yet")
