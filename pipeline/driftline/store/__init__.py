"""The artifact store: immutable folders of Parquet shards or model files, found by key."""
