"""Starts a whole stack on one host. Nothing on the serving path imports this."""
