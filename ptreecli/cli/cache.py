"""`ptree cache`."""

import click


@click.group()
def cache() -> None:
    """Manage phasic's cache of reward-compute graphs."""
