"""Which steps of a run stay: one rule, for `prune` and for `Run`."""
