"""The handlers that users attach to Ignite's engines."""
