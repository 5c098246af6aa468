"""DeepSpeed's engines, set up for our groups. All knowledge of DeepSpeed's internals lives here."""
