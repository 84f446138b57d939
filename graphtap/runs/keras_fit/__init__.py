"""Hands the batches of Keras's `fit`, `evaluate` and `predict` to graphtap's callbacks.

Keras shows a callback only its metrics. So for each step, `callback.py` puts a function from
`steps.py` in the place of the model's compiled one. That is compiled by Keras too, from the model's
own step, which `capture.py` makes return the predictions and the selected layers' outputs as well.
`sources.py` tells in what order Keras reads its data, and `ids.py` pairs ids with samples.
`losses.py` gives each sample's loss, and `batches.py` puts all this into a `Batch`.
"""
