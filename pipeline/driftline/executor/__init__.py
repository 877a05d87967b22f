"""From a recipe to finished jobs: plans them, checks them, and runs them in workers."""
