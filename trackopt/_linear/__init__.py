"""Linear models, their losses, and the loops that fit them."""
