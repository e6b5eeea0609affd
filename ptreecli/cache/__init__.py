"""The phasic cache."""
