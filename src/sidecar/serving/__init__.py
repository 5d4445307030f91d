"""The Dynamo side: registration, the request handler and the way back to the frontend."""
