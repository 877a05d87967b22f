"""One module for each stage. Each turns settings and input artifacts into a job."""
