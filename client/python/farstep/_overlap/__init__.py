"""`overlap()`: runs the transfers during the forward and backward passes."""
