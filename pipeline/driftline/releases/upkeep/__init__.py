"""Maintenance of a whole store: `gc` and `verify`."""
