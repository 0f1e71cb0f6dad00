"""Rewrites preprocessed C so that C++ accepts it and reads it as C does.

What a macro can do, such as replacing `double`, is left to detail/taped_c.h. The system's headers
are part of the text, so their prototypes and the source's own change alike.
"""

import re
from collections.abc import Sequence

_MARKER = r"^#[^\n]*"  # The preprocessor's note of the file and line, or a pragma.
_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_TOKEN = rf"{_MARKER}|[][(){{}},;?:]"
# A function's name, the names of its parameters, and their declarations before its body.
_OLD_STYLE = (
    r"\b(?!if\b|while\b)(\w+)\s*\(([\w\s,]+)\)"
    r"(\s*\w(?:(?:[^;{}=(]|\(\s*\*|(?<=\))\()*;){1,64})(?=(?:\s|#.*\n)*\{)"
)
_DEFINITION = r"\b(\w+)\s*\((?:[^(){};]|\([^(){};]*\))*\)(?:\s|#.*\n)*\{"
_FLOATING = (  # A function that returns a double or a float, or takes one first.
    r"\b(?:double|float)\s+(?!__attribute|__asm)(\w+)\s*\("
    r"|\b(?:int|long|void|char)[\s*]+(\w+)\s*\((?:long )?(?:double|float)\b"
)
_BEFORE_CONSTANT = (  # The start of a statement such as `const double g = 9.81;`.
    r"(?<![^;}])(?:\s|#.*\n)*+(?![^;=]*\b(?:static|extern)\b)(?=[^;(){}=]*\bconst\b[^;(){}]*=)"
)
_HEADER = "#include <extautograd/detail/taped_c.h>"
# Patterns and their replacements, in order.
_REWRITES = {
    r"\blong\s+double\b|\bdouble\s+long\b": "double",
    # complex.h may be included and never used.
    r"\b(?:double|float)\s+_Complex\b|\b_Complex\s+(?:double|float)\b": "complex_in_c",
    r"\(\(void ?\*\) ?0\)": "__null",
    r"(?:\bconst\s+)?\bvoid\s*(?:const\s*)?\*(?!\s*\w+\s*,\s*\*)": "EXTAUTOGRAD_VOID_POINTER ",
    # A parameter such as `double a[n]` means the same as `double a[]`.
    r"([(,]\s*(?:(?!sizeof)\w+\s+)+\w+\s*)\[[^][\n]*\]": r"\1[]",
}
_ENUM = r"\b((?:(?:typedef|static|const)\s+)*)enum\b\s*(\w*)\s*(\{[^{}]*\})"


def translate(texts: Sequence[str], routine: str) -> list[str]:
    """Each file as C++. The one that defines `routine` also tells the worker how to call it."""
    literals: list[str] = []

    def set_aside(literal: re.Match[str]) -> str:  # So that no rewrite can touch it.
        literals.append(literal[0])
        return f'"{len(literals) - 1}"'

    texts = [re.sub(_LITERAL, set_aside, text) for text in texts]
    texts = [re.sub(_OLD_STYLE, _prototype, text) for text in texts]
    defined = [set(re.findall(_DEFINITION, text)) for text in texts]
    floating = [{a or b for a, b in re.findall(_FLOATING, text)} for text in texts]
    own = set().union(*defined) & set().union(*floating)
    home = next((k for k, names in enumerate(defined) if routine in names), 0)
    files = []
    for k, text in enumerate(texts):
        text = _enums_as_integers(re.sub(_BEFORE_CONSTANT, _exported, text))
        for pattern, replacement in _REWRITES.items():
            text = re.sub(pattern, replacement, text)
        # With its new types a function needs a new name, or it could link to its plain version.
        # One that the files define is their own. The tape supplies the others.
        names = dict.fromkeys(floating[k], "taped") | dict.fromkeys(own, "own")
        lines = [f"#define {name} {name}_{suffix}" for name, suffix in sorted(names.items())]
        lines += [_mark_conditionals(text), '# 1 "<entry>"']
        lines += [f"EXTAUTOGRAD_ROUTINE({routine})"] * (k == home)
        files.append("\n".join([_HEADER, *lines, "EXTAUTOGRAD_END_OF_C"]))
    return [re.sub(r'"(\d+)"', lambda number: literals[int(number[1])], file) for file in files]


def _enums_as_integers(text: str) -> str:
    """In C, a variable of an enum is an integer, which is unsigned unless a value is negative."""
    types = {}

    def definition(enum: re.Match[str]) -> str:
        qualifiers, tag, values = enum.groups()
        types[tag] = "int" if re.search("[-~]", values) else "unsigned"
        return f"enum {values}; {qualifiers}{types[tag]} "

    text = re.sub(_ENUM, definition, text)
    return re.sub(r"\benum\s+(\w+)", lambda use: types.get(use[1], "int"), text)


def _prototype(definition: re.Match[str]) -> str:
    """`f(a, n) double *a; int n;`, in the style of K&R, as `f(double *a, int n)`."""
    name, parameters, declarations = definition.groups()
    declared = {}
    for declaration in re.sub(_MARKER, "", declarations, flags=re.M).split(";"):
        if parts := re.fullmatch(r"\s*((?:\w+\b\s*(?=[\w*(]))+)(.+)", declaration, re.S):
            for own in re.findall(r"(?:\([^()]*\)|[^,])+", parts[2]):
                declared[re.split(r"\W+", f" {own}")[1]] = " ".join((parts[1] + own).split())
    names = re.findall(r"\w+", parameters)
    if not declared or not declared.keys() <= set(names):
        return definition[0]
    typed = ", ".join(declared.get(own, f"int {own}") for own in names)
    return f"{name}({typed})" + "\n" * definition[0].count("\n")


def _exported(place: re.Match[str]) -> str:
    """C++ hides a constant from other files, unless it is `extern`."""
    before = place.string[: place.start()]
    return place[0] + "extern " * (before.count("{") == before.count("}"))


def _mark_conditionals(text: str) -> str:
    """`c ? a : b` as `c ? (Operand(), a) : (Operand(), b)`. taped_c.h says why."""
    start, opened = " (extautograd::Operand(), ", [""]

    def mark(match: re.Match[str]) -> str:
        token, ends = match[0], ""
        while opened[-1] == ":" and token in ",;:)]}":
            ends += opened.pop().replace(":", ")")
        if token in "([{?":
            opened.append(token)
        elif token in ")]}":
            opened.pop()
        elif token == ":" and opened[-1] == "?":
            opened[-1], token = ":", f") :{start}"
        return ends + token + start * (token == "?")

    marked = re.sub(_TOKEN, mark, text, flags=re.M)
    # A null pointer must stay bare, and GNU C may leave the middle operand out.
    return re.sub(rf"{re.escape(start)}(\s*(?:0L?|__null)?\s*)\)", r"\1", marked)
