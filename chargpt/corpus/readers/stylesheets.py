"""Which elements of a page are hidden: by an attribute, their own style or a style sheet."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

HIDING = {"display": {"none"}, "visibility": {"hidden", "collapse"}}
Declaration = tuple[bool, str, bool]  # whether it is !important, its property, and whether it hides


class Rule:
    """One selector, as tinycss2's tokens, and what it declares."""

    def __init__(self, tokens: list[Any], declarations: list[Declaration], order: int) -> None:
        self.tokens, self.declarations = tokens, declarations
        ids = classes = names = 0
        self.key = ""  # an id, class or name that an element needs in order to match
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.type == "hash":
                ids, self.key = ids + 1, f"#{token.value}"
            elif token.type == "ident" and before == ".":
                classes, self.key = classes + 1, f".{token.value}"
            elif token.type == "[] block" or before == ":":
                classes += 1
            elif token.type == "ident":
                names, self.key = names + 1, token.lower_value
            elif token.type == "whitespace" or token in (">", "+", "~"):
                self.key = ""
        self.rank = ids, classes, names, order

    def matches(self, tag: Any) -> bool:
        return bool(self._selector and self._selector.match(tag))

    @cached_property
    def _selector(self) -> Any:
        import soupsieve
        import tinycss2

        try:
            return soupsieve.compile(tinycss2.serialize(self.tokens))
        except (soupsieve.SelectorSyntaxError, NotImplementedError):  # such as ::before
            return None


class Styles:
    """The rules are filed by their keys, since a saved page may have thousands."""

    def __init__(self, soup: Any, linked: Callable[[str], bytes]) -> None:
        import tinycss2

        self._rules: dict[str, list[Rule]] = {}
        sheets = (tinycss2.parse_stylesheet(css, True, True) for css in _sheets(soup, linked))
        found = (rule for sheet in sheets for rule in _rules(sheet))
        for order, (selector, declarations) in enumerate(found):
            rule = Rule(selector, declarations, order)
            self._rules.setdefault(rule.key, []).append(rule)

    def hides(self, tag: Any) -> bool:
        if tag.name in ("[document]", "html", "body"):  # a page hides those only until it loads
            return False
        if tag.has_attr("hidden") or tag.name == "template":
            return True
        keys = ["", tag.name, f"#{tag.get('id')}", *(f".{name}" for name in tag.get("class", ()))]
        rules = sorted((r for key in keys for r in self._rules.get(key, ())), key=lambda r: r.rank)
        declared = [each for rule in rules if rule.matches(tag) for each in rule.declarations]
        declared += _declarations(tag["style"]) if tag.has_attr("style") else []
        declared.sort(key=lambda declaration: declaration[0])  # the last one of a property wins
        return any({name: hides for _, name, hides in declared}.values())


def _sheets(soup: Any, linked: Callable[[str], bytes]) -> Iterator[str]:
    """Of the linked ones, those that were saved with the page. Nothing is downloaded."""
    for tag in soup.find_all(["style", "link"]):
        on_screen = tag.get("media", "").strip().lower() in ("", "all", "screen")
        if not on_screen or tag.find_parent("noscript"):
            continue
        if tag.name == "style":
            yield tag.get_text()
        elif [word.lower() for word in tag.get("rel", ())] == ["stylesheet"]:
            path = unquote(re.split("[?#]", tag.get("href", ""))[0])
            if not re.search(r"^[/\\]|:", path):
                yield linked(path).decode("utf-8-sig", errors="replace")


def _rules(nodes: list[Any], always: bool = True) -> Iterator[tuple[list[Any], list[Declaration]]]:
    """A rule for only some screens can show text but not hide it: some readers do see it."""
    import tinycss2

    for node in nodes:
        if node.type == "qualified-rule":
            declarations = [each for each in _declarations(node.content) if always or not each[2]]
            for selector in _selectors(node.prelude) if declarations else ():
                yield selector, declarations
        elif node.type == "at-rule" and node.content:
            keyword, query = node.lower_at_keyword, tinycss2.serialize(node.prelude).strip().lower()
            if keyword in ("media", "supports", "layer") and query != "print":
                everywhere = keyword == "layer" or query in ("all", "screen")
                yield from _rules(tinycss2.parse_rule_list(node.content), always and everywhere)


def _selectors(prelude: list[Any]) -> Iterator[list[Any]]:
    tokens: list[Any] = []
    for token in [*prelude, ","]:
        if token != ",":
            tokens.append(token)
            continue
        while tokens and tokens[-1].type == "whitespace":
            tokens.pop()
        yield tokens
        tokens = []


def _declarations(block: str | list[Any]) -> list[Declaration]:
    import tinycss2

    found = []
    for node in tinycss2.parse_blocks_contents(block, skip_comments=True):
        if node.type == "declaration" and node.lower_name in HIDING:
            value = tinycss2.serialize(node.value).strip().lower()
            found.append((node.important, node.lower_name, value in HIDING[node.lower_name]))
    return found
