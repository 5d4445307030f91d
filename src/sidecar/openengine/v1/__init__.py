"""OpenEngine v1 messages, generated from proto/ by `make stubs`."""
