"""FSDP2 models that are resized in place. Only `Job.sharded` imports this, which takes a second."""
