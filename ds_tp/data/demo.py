"""The demo's corpus, which needs no download."""


def demo_text() -> str:
    """Return the help topics that come with Python, which are about half a megabyte of English."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))
