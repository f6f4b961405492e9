"""Transfers and devices: how ranks meet, and how bytes move between them."""
