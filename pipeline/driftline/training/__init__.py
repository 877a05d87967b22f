"""Packing and the TRL trainers. No other package imports TRL."""
