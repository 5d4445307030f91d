"""Open requests: the handler, each role's part, handoffs, and the way back to the frontend."""
