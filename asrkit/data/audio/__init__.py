"""Reading audio from files, pipes, shards and manifests, and resampling it."""
