"""Changing jobs in place. `prepare` checks an edit and works out its updates, and `apply` sends them."""
