"""Carries the engine's KV cache events to Dynamo's router, and repairs what is lost."""
