"""The arithmetic of one device. Each operation has a plain form and, where it pays, a fast one; `choice` picks."""
