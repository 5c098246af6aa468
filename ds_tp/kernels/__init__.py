"""The arithmetic on one device. Each operation has a plain form and may have a fast one; `choice` picks."""
