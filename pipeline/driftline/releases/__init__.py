"""Named versions of data sets and models: making, reading and copying them."""
