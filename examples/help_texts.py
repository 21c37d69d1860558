"""Python's own help texts: English prose that every installation has."""

from pydoc_data.topics import topics


def load() -> tuple[str, str]:
    """The training text and the held-out text, with a paragraph on each line."""
    # Topics quote one another, so repeated paragraphs go before every tenth is held out.
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    unique = list(dict.fromkeys(paragraphs))
    return "\n".join(p for i, p in enumerate(unique) if i % 10), "\n".join(unique[::10])
