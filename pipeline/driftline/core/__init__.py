"""The vocabulary that every other package shares: records, settings, plug-ins and errors."""
