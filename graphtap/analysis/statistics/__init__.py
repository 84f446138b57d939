"""Statistics of tensors, and the checks that find problems in them.

`extract` and `report` share all of this, so their figures agree. In the order of the data's way:

- `unpadding`: a tensor of one batch, without its padding.
- `accumulator`: moments, counts and a histogram, merged batch by batch.
- `units`: dead channels and saturated activations.
- `checks`: all that is gathered for one tensor, and the list of checks on it.
- `tensors` and `totals`: the rows of `extract`'s table, for one run and for a data set.
"""
