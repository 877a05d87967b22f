"""Runs a job on several processes: local or Ray replicas, and torchrun's training ranks."""
