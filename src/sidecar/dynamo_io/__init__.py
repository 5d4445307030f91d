"""All that knows Dynamo's API. No other package imports Dynamo.

A comment that starts with "Workaround" names the versions that need it, and has a test against the
real runtime in tests/dynamo_io, unless it names another.
"To 1.7" means 1.6.1 and the 1.7 nightly.
"""
