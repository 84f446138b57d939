"""Works around the forms that a provider refuses or gets wrong, just before a session opens."""
