"""Where tasks come from: files, the Hub or a built-in generator."""
