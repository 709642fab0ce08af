"""Times a rule beside its peers."""
