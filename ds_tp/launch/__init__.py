"""Starting ranks, stopping them, and reporting why one failed. torch is imported only where it is needed."""
