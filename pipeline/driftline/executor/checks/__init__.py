"""Checks that find a bad recipe or bad data before any weights load."""
