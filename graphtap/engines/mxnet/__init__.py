"""The MXNet engine: the real executor, on a symbol that is rewritten to expose its tensors."""
