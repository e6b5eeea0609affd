"""Element types, typed constants, windows, placements and sharded values."""
