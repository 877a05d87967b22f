"""Recipes: their settings, and reading them from YAML."""
