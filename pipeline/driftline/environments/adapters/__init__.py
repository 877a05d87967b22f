"""Environments that connect to other libraries and servers. Each library is an extra."""
