"""Scripts that build the files in `models/`."""
