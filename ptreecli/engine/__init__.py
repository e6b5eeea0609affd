"""Turns a writer's steps into bounded tasks, runs them and commits once."""
