"""Our place among peers: the model card, conflicts, registration, and the report to `status`."""
