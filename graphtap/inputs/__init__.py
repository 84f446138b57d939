"""The inputs of one call: validation, synthetic inputs, images, text and array files."""
