"""The folder that a data-set run is kept in. `docs/store.md` gives the format."""
