"""What the tests share: ranks, tiny models, references and stand-ins."""
