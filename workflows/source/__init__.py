"""What the JSON files of the workflows are written from, by `scripts/workflows.py`."""
