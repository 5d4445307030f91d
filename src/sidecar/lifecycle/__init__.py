"""Watches the engine, answers probes, and drains."""
