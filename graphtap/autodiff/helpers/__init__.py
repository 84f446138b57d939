"""Code that several gradient rules share. Nothing here registers a rule."""
