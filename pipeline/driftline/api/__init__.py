"""The verbs of the command line, as functions.

Each takes the path of a recipe. `overrides` maps dotted keys to values, as `--set` does, and
`store` defaults to $DRIFTLINE_STORE or else ./artifacts.
"""
