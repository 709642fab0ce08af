"""Parameter groups, and the rule and options that each one has."""
