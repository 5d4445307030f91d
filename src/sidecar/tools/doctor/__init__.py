"""Checks a live engine. Nothing on the serving path imports this."""
