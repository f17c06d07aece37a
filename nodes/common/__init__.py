"""What the nodes and both routes share."""
