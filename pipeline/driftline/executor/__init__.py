"""Turns a recipe into finished artifacts: plans the jobs, checks them, and runs them in workers."""
