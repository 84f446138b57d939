"""Services that know nothing of graphs: memory, display, notes and the MXNet import shim."""
