"""Packing and the TRL trainer. No other package imports TRL."""
