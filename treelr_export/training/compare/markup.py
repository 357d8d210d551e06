"""HTML and SVG as element trees. Text is only ever added as text, so a column name cannot become markup."""

from xml.etree.ElementTree import Element


def element(tag: str, *children: Element | str, **attributes: str | float) -> Element:
    """`class_` is the attribute class, and `stroke_width` is stroke-width."""
    written = {
        name.rstrip("_").replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}".removesuffix(".0")
        for name, value in attributes.items()
    }
    made = Element(tag, written)
    for child in children:
        if not isinstance(child, str):
            made.append(child)
        elif len(made):
            made[-1].tail = (made[-1].tail or "") + child
        else:
            made.text = (made.text or "") + child
    return made
