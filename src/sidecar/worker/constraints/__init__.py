"""What limits the tokens of an answer: schemas, tags for tool calls, and thinking before them."""
