"""Turns Dynamo's requests into OpenEngine's, and the engine's events back. No I/O."""
