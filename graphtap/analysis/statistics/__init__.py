"""Statistics of tensors, and the checks that find problems in them."""
