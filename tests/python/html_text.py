"""Extracts the tags and the text of an HTML document."""

from html.parser import HTMLParser


class ParsedHtml(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.tags: set[str] = set()
        self.text_nodes: list[str] = []
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.tags.add(tag)

    def handle_data(self, data: str) -> None:
        self.text_nodes.append(data)
