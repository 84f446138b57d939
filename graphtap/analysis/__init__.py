"""Questions about models and results, answered as data."""
