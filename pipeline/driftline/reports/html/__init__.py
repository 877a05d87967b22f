"""One self-contained HTML page on all that a recipe has finished."""
