"""Scores how far one model's outputs are from a reference's, over any number of batches.

`diff` and `quantize` both judge with this. The files, in the order of the work:

    judged      the tensors to judge: the outputs, or the expressions that `on` gives
    branches    the parts of a tensor that a Concat has joined
    roles       which axes hold samples, tokens, channels and classes
    channels    running sums for each channel, and the groups of channels with a scale of their own
    parts       the branches and groups that are judged apart
    metrics     the value and the gradient of each metric
    tally       one judged tensor's scores
    scorer      all of them
    selections  what to judge in place of rows that non-maximum suppression has picked
"""
