"""Scripts for working on graphtap. Run them from the checkout, as `python -m tools.NAME`."""
