"""What several stages use. The stages themselves meet only through artifacts."""
