"""Everything that can be found wrong before weights load."""
