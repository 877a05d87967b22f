"""The kinds of data set. Each names the artifacts that it needs, and turns them into examples."""
