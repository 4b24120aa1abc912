"""One renderer per output. Nothing here decides anything."""
