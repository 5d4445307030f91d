"""Our place among peers: the model card, conflicts, registration, and what we tell them."""
