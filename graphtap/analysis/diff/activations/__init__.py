"""The tensors of one side of a comparison, from a model's run or from a recording."""
