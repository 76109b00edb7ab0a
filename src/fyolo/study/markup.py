"""Build HTML and SVG elements. MarkupSafe escapes every string that is not already `Markup`."""

from collections.abc import Iterable

from markupsafe import Markup, escape

Content = str | Iterable["Content"]


def render_tag(selector: str, *content: Content, **attributes: object) -> Markup:
    """Return an element. `selector` is a tag name with optional classes, as in "td.number".

    Underscores in the names of `attributes` become hyphens.
    """
    name, *classes = selector.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    pairs = (Markup(' {}="{}"').format(key.replace("_", "-"), value) for key, value in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, _join_content(pairs), _join_content(content))


def _join_content(content: Content) -> Markup:
    return escape(content) if isinstance(content, str) else Markup().join(map(_join_content, content))
