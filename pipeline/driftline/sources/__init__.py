"""Reads tasks and logged dialogues from files, the Hub, releases and built-in generators."""
