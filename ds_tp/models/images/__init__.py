"""Images beside the token ids: the ranks divide them, run the vision tower, and send its features to the tokens."""
