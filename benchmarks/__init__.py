"""Driftline beside the stock stack. docs/speed.md has the method and the figures."""
