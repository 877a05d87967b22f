"""Spreading a job over processes: replicas on this machine or on Ray, and where ranks run."""
