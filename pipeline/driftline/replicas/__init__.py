"""Running a job's shards on several copies of its model, on this machine or on a Ray cluster."""
