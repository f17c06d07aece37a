"""Per-head RMS norm and rotary position embedding of queries and keys."""
