"""State on its way between live objects and files. Nothing here knows of engines."""
