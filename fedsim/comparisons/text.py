"""Keeping a user's text as text in a terminal, Markdown and LaTeX."""

import re

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
    }
)
# An underscore is markup only at the edge of a word.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def printable(text: str) -> str:
    """`text` on one line, with nothing that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def for_latex(text: str) -> str:
    return text.translate(_LATEX)


def for_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)
