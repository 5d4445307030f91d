"""The model's small files: fetching them, trying them in a frontend, and reading the tokenizer."""
