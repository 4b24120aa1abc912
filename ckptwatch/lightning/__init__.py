"""The callback, the save hook, and the keeper of the last good save."""
