"""Environments in which another model speaks."""
