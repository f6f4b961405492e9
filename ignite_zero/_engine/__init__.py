"""Extending an Ignite engine, and keeping it on the same event on every rank."""
