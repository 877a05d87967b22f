"""Running Python that a model wrote, or whose arguments it chose."""
