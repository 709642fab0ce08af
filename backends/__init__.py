"""Array libraries and kernels. Nothing here knows a rule by name, and nothing here is public."""
