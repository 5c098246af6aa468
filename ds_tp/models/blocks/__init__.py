"""A strategy for each kind of block: which modules it matches, how it can be split, and its forward."""
