"""From tokens to samples, and the order in which steps read them."""
