"""The token cache, and the formats of earlier releases."""
