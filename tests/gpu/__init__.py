"""`make test-gpu`: the checks that need a GPU. They need neither pytest nor a network."""
