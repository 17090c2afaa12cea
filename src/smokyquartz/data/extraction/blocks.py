"""Cut a parsed page into blocks of Markdown: paragraphs, headings, list items, code and tables.

One walk over the DOM writes all the text that a page shows, and notes where each block lies in the
tree. Nothing is judged here, so the same walk converts a fragment of HTML whole.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from turbohtml import Element, Node, Text

from smokyquartz.data.extraction.code_blocks import (
    CODE_CLASS,
    code_text,
    fence,
    is_numbered_listing,
)
from smokyquartz.data.extraction.formulas import FORMULA_CLASS, formula_markdown
from smokyquartz.data.extraction.inline_marks import CODE_TAGS, MARKED_TAGS, mark

# A block's kind. A heading's is its level, from 1 to 6.
PARAGRAPH, LIST_ITEM, CODE, TABLE = 0, 7, 8, 9

# What a tag does. Those from _BOX on start a new block.
_INLINE, _LINK, _BOLD, _MARKED, _BREAK, _IMAGE, _FORMULA, _SKIP = range(8)
_BOX, _HEADING, _LIST, _ITEM, _QUOTE, _PRE, _TABLE = range(8, 15)
_TAGS_BY_ROLE = {
    _LINK: "a button",
    _BOLD: "b strong",
    _MARKED: " ".join(MARKED_TAGS | CODE_TAGS),
    _BREAK: "br",
    _IMAGE: "img",
    _FORMULA: "math mjx-container script",
    _SKIP: "head title style template svg iframe object embed canvas video audio select datalist"
    " textarea input rp noembed noframes link meta source map",
    _BOX: "html body div p section article main header footer nav aside form fieldset legend figure"
    " figcaption address center details summary dialog dl dt dd hr hgroup search noscript"
    " caption thead tbody tfoot tr td th marquee",
    _HEADING: "h1 h2 h3 h4 h5 h6",
    _LIST: "ul ol menu dir",
    _ITEM: "li",
    _QUOTE: "blockquote",
    _PRE: "pre xmp listing plaintext",
    _TABLE: "table",
}
_ROLES = {tag: role for role, tags in _TAGS_BY_ROLE.items() for tag in tags.split()}

# Text that is meant for screen readers, and the links that sites put beside headings.
_AID_CLASS = re.compile(
    r"(?:^|\s)(?:sr-only|visually-?hidden|screen-reader-text|headerlink|hash-link|mw-editsection"
    r"|material-(?:icons|symbols)[\w-]*|jammer)(?:\s|$)"
)
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_SHIFTED_STYLE = re.compile(r"vertical-align\s*:\s*(sup|sub)", re.IGNORECASE)
_MAX_HIDDEN_INLINE = 100  # characters; more than this is the text behind a "Read more"
_MAX_NESTING = 4  # levels of lists or quotations that are marked
_MAX_SPAN = 50  # columns in which a table's merged cells are aligned


class Block(NamedTuple):
    """One block of a page's text."""

    text: str
    prefix: str  # the Markdown of a heading, list item or quotation
    inline_names: str  # the classes of the inline elements in it
    box: int  # the innermost block-level element that holds it
    kind: int
    link_chars: int
    bold_chars: int
    images: int  # since the block before
    breaks: int  # `<br>` tags since the block before


class Box(NamedTuple):
    """A block-level element that holds text."""

    tag: str
    names: str  # its class, id, role and itemprop
    parent: int
    hidden: bool
    start: int  # its blocks are those from `start` up to `end`
    end: int


class Layout(NamedTuple):
    """A page's blocks, and its boxes with each parent before its children."""

    blocks: list[Block]
    boxes: list[Box]

    def separators(self) -> list[str]:
        """Return what goes before each block: a line break within a paragraph or list, or two."""
        separators, previous = [], None
        for block in self.blocks:
            if previous is None:
                separators.append("")
            elif block.kind == LIST_ITEM == previous.kind or (
                block.breaks == 1 and block.box == previous.box and previous.kind < CODE
            ):
                separators.append("\n")
            else:
                separators.append("\n\n")
            previous = block
        return separators


def split_blocks(root: Node) -> Layout:
    """Convert everything under a node. Box 0 stands for the node itself."""
    walker = _Walker()
    walker.visit(root)
    walker.flush()
    walker.boxes[0] = Box("", "", 0, False, 0, len(walker.blocks))
    return Layout(walker.blocks, walker.boxes)


_UNFINISHED = Box("", "", 0, False, 0, 0)
_new_tuple = tuple.__new__  # skips a named tuple's constructor, which is written in Python


class _Walker:
    """The state of one walk. `visit` takes one stack frame for each level of the tree."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.boxes = [_UNFINISHED]
        self.box = 0
        self.parts: list[str] = []  # of the block that is being written
        self.inline_names = ""
        self.flushes = self.link_chars = self.bold_chars = self.images = self.breaks = 0
        self.in_link = self.in_bold = self.in_code = self.heading = self.quotes = self.items = 0
        self.marker = ""  # of the list item whose first block is still to come
        self.number: int | None = None  # of the next item, in an ordered list
        self.cells: list[tuple[int, Element, int, int]] = []  # row's box, cell, range of blocks

    def visit(self, node: Node) -> None:
        parts, blocks, boxes = self.parts, self.blocks, self.boxes
        for child in node:
            if type(child) is Text:
                data = child.data
                if parts or not data.isspace():
                    parts.append(data)
                    if self.in_link:
                        self.link_chars += len(data.strip())
                    if self.in_bold:
                        self.bold_chars += len(data)
                continue
            if type(child) is not Element:
                continue
            tag = child.tag
            role = _ROLES.get(tag, _INLINE)
            if role == _SKIP:
                continue
            attr = child.attr
            names = attr("class") or ""
            special = _class_role(names) if names else _INLINE
            if _FORMULA in (role, special) or role == _IMAGE:
                if (formula := formula_markdown(child)) is not None:
                    self.add_formula(formula)
                    continue
                if role == _IMAGE:
                    self.add_image(child, names)
                    continue
                if tag == "script":
                    continue
            style = attr("style")
            hidden = attr("hidden") is not None or bool(style and _HIDDEN_STYLE.search(style))

            if role < _BOX and special != _PRE:
                if role == _BREAK:
                    self.add_break()
                    continue
                # In a cell that shows only an icon, the text for screen readers is the value.
                is_aid = special == _SKIP and (parts or getattr(node, "tag", "") != "td")
                if (hidden or is_aid) and len(child.text) <= _MAX_HIDDEN_INLINE:
                    continue
                if names and len(self.inline_names) < 200:
                    self.inline_names += " " + names
                if style and (shifted := _SHIFTED_STYLE.search(style)) and role != _MARKED:
                    role, tag = _MARKED, shifted[1].lower()
                if role == _LINK:
                    is_link = tag != "a" or attr("href") is not None
                    self.in_link += is_link
                    self.visit(child)
                    self.in_link -= is_link
                    if tag != "a" and parts:
                        parts.append(" ")
                elif role == _BOLD:
                    self.in_bold += 1
                    self.visit(child)
                    self.in_bold -= 1
                elif role != _MARKED:
                    self.visit(child)
                elif tag == "code" and _is_code_block(child, starts_block=not parts):
                    self.flush()
                    self.add_code(child)
                else:
                    start, flushes = len(parts), self.flushes
                    is_code = tag in CODE_TAGS
                    self.in_code += is_code
                    self.visit(child)
                    self.in_code -= is_code
                    if flushes == self.flushes and not (is_code and self.in_code):
                        parts[start:] = mark(child, tag, "".join(parts[start:]))
                continue

            if parts:
                self.flush()
            parent, start = self.box, len(blocks)
            self.box = box = len(boxes)
            boxes.append(_UNFINISHED)
            if _PRE in (role, special) or (role == _TABLE and is_numbered_listing(child)):
                self.add_code(child)
            elif role == _BOX:
                self.visit(child)
                if parts:
                    self.flush()
                if tag in ("td", "th"):
                    self.cells.append((parent, child, start, len(blocks)))
            else:
                outer = self.enter(child, role)
                self.visit(child)
                if parts:
                    self.flush()
                self.leave(role, outer, start)
            self.box, self.breaks = parent, 0
            if len(blocks) == start and tag != "tr":
                del boxes[box:]
            else:
                for name in ("id", "role", "itemprop"):
                    if value := attr(name):
                        names += " " + value
                boxes[box] = _new_tuple(Box, (tag, names, parent, hidden, start, len(blocks)))

    def enter(self, element: Element, role: int) -> int | None:
        """Set the state for a heading, list, quotation or table. Returns what `leave` restores."""
        outer: int | None = None
        if role == _ITEM:
            marker = "- "
            if self.number is not None:
                number = _integer(element, "value", self.number)
                marker, self.number = f"{number}. ", number + 1
            self.marker = "   " * min(self.items, _MAX_NESTING) + marker
            self.items += 1
        elif role == _HEADING:
            outer, self.heading = self.heading, int(element.tag[1])
        elif role == _LIST:
            outer = self.number
            self.number = _integer(element, "start", 1) if element.tag == "ol" else None
        elif role == _QUOTE:
            self.quotes += 1
        else:
            outer = len(self.cells)
        return outer

    def leave(self, role: int, outer: int | None, start: int) -> None:
        if role == _ITEM:
            self.items -= 1
            self.marker = ""
        elif role == _HEADING:
            self.heading = outer or 0
        elif role == _LIST:
            self.number = outer
        elif role == _QUOTE:
            self.quotes -= 1
        else:
            self.merge_table(self.cells[outer:], start)
            del self.cells[outer:]

    def flush(self) -> None:
        """End the block that is being written."""
        self.flushes += 1
        text = " ".join("".join(self.parts).split())
        self.parts.clear()
        if not text.strip("\u200b\ufeff "):
            return
        kind, prefix = PARAGRAPH, ""
        if self.heading:
            kind, prefix = self.heading, "#" * self.heading + " "
        elif self.marker:
            kind, prefix = LIST_ITEM, self.marker
        if self.quotes:
            prefix = "> " * min(self.quotes, _MAX_NESTING) + prefix
        self.add_block(text, prefix, kind)

    def add_block(self, text: str, prefix: str, kind: int) -> None:
        fields = (
            text,
            prefix,
            self.inline_names,
            self.box,
            kind,
            self.link_chars,
            self.bold_chars,
            self.images,
            self.breaks,
        )
        self.blocks.append(_new_tuple(Block, fields))
        self.marker = self.inline_names = ""
        self.link_chars = self.bold_chars = self.images = self.breaks = 0

    def add_break(self) -> None:
        if self.heading or self.in_code:
            self.parts.append(" ")
            return
        if self.parts:
            self.flush()
        self.breaks += 1

    def add_image(self, image: Element, names: str) -> None:
        self.images += 1
        if "emoji" in names and not (alt := image.attr("alt") or "").isascii():
            self.parts.append(alt)

    def add_formula(self, formula: str) -> None:
        if formula:
            follows_formula = self.parts and self.parts[-1].endswith("$")
            self.parts.append(" " + formula if follows_formula else formula)

    def add_code(self, element: Element) -> None:
        if not (code := code_text(element)):
            return
        # Some Chinese sites hold prose in `<pre>`, to keep its line breaks.
        if code.count("。") + code.count("，") > len(code) / 25 and not element.select("code"):
            for line in code.split("\n"):
                self.parts.append(line)
                self.add_break()
        else:
            self.add_block(fence(code, element), "", CODE)

    def merge_table(self, cells: list[tuple[int, Element, int, int]], start: int) -> None:
        """Replace the blocks of a table by one Markdown table, unless it only lays out the page."""
        blocks = self.blocks
        if not _holds_data(cells, blocks):
            return
        first, last = cells[0][2], cells[-1][3]  # a caption comes before or after them
        inner = blocks[first:last]
        if len(inner) != sum(end - begin for _, _, begin, end in cells):
            return
        text = _table_markdown(cells, blocks)
        links, bold = sum(b.link_chars for b in inner), sum(b.bold_chars for b in inner)
        images = sum(block.images for block in inner)
        blocks[first:last] = [Block(text, "", "", self.box, TABLE, links, bold, images, 0)]
        blocks[start:] = [block._replace(box=self.box) for block in blocks[start:]]
        del self.boxes[self.box + 1 :]


@lru_cache(maxsize=1 << 14)
def _class_role(names: str) -> int:
    roles = set(map(_single_class_role, names.split()))  # names recur far more than their lists do
    return _FORMULA if _FORMULA in roles else max(roles, default=_INLINE)


@lru_cache(maxsize=1 << 14)
def _single_class_role(name: str) -> int:
    if FORMULA_CLASS.match(name):
        return _FORMULA
    return _PRE if CODE_CLASS.match(name) else _SKIP if _AID_CLASS.match(name) else _INLINE


def _integer(element: Element, name: str, default: int) -> int:
    value = element.attr(name)
    return int(value) if value and value.isdecimal() and len(value) < 10 else default


def _is_code_block(code: Element, starts_block: bool) -> bool:
    """Tell whether a `<code>` outside any `<pre>` has several lines."""
    if len(code) > 1 and code.select_one("br, div") is not None:
        return True
    return starts_block and code.text.strip().count("\n") > 1


def _holds_data(cells: list[tuple[int, Element, int, int]], blocks: list[Block]) -> bool:
    """Tell a table of data, which has a grid of small cells, from one that lays out a page."""
    filled = [(row, start, end) for row, _, start, end in cells if end > start]
    rows = len({row for row, _, _ in filled})
    has_header = sum(cell.tag == "th" for _, cell, _, _ in cells[:3]) >= 2
    if rows < 2 or (len(filled) < 1.3 * rows and not has_header):
        return False
    max_blocks, max_chars = (20, 3000) if has_header else (5, 600)
    return all(
        end - start <= max_blocks
        and all(block.kind < CODE for block in blocks[start:end])
        and sum(len(block.text) for block in blocks[start:end]) <= max_chars
        for _, start, end in filled
    )


def _table_markdown(cells: list[tuple[int, Element, int, int]], blocks: list[Block]) -> str:
    """Write a pipe table. A merged cell is followed by empty ones, so that columns stay aligned."""
    rows: list[list[str]] = []
    covered_until: dict[int, int] = {}  # for a column, the last row that a cell above spans
    current = None
    for row, cell, start, end in cells:
        if row != current:
            rows.append([])
            current = row
        line = rows[-1]
        while covered_until.get(len(line), 0) >= len(rows):
            line.append("")
        column = len(line)
        line.append(" ".join(block.text for block in blocks[start:end]).replace("|", r"\|"))
        if column < _MAX_SPAN:
            line += [""] * (min(_integer(cell, "colspan", 1), _MAX_SPAN - column) - 1)
            if (height := _integer(cell, "rowspan", 1)) > 1:
                covered_until |= dict.fromkeys(range(column, len(line)), len(rows) + height - 1)
    rows = [line for line in rows if any(line)]
    width = max(map(len, rows))
    rows[0] += [""] * (width - len(rows[0]))
    rows.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(line)} |" for line in rows)
