"""Pins, the catalog and downloads: that a file is the one meant."""
