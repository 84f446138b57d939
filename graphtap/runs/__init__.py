"""Runs a tap on one batch or on a data set: the loop, workers, Dask, metrics and the store."""
