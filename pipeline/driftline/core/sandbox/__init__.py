"""A sandbox for Python code that a model wrote, and for functions whose arguments it chose."""
