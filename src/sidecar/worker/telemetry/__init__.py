"""What the sidecar reports about itself and its engine."""
