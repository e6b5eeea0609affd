"""Runs the YAML files of mergekit (Goddard et al., 2024), as its manual describes them."""
