"""Arithmetic on columns, parsed by a grammar of its own. No text is ever run as Python."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn

from dask_reduce.errors import ParameterError

#: The functions of one argument, and those of two or more.
UNARY = (
    *("abs", "sqrt", "exp", "log", "log1p", "log2", "log10"),
    *("sin", "cos", "floor", "ceil", "float"),
)
FOLDED = ("min", "max")

_MOST_NESTED = 50
_LONGEST_SHOWN = 200
_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>[^\W\d]\w*)|(?P<quoted>`(?:[^`]|``)*`)|(?P<sign>\*\*|//|\S)"
)
_HINTS = {
    "^": "Write a power as **.",
    "`": "Close the backtick.",
    **dict.fromkeys("'\"[", "Put a column's name in backticks: `unit price`."),
}
_GENERAL_HINT = (
    "Only numbers, columns, + - * / // % ** and a few functions are allowed. "
    "A name with spaces goes in backticks."
)


class Term(NamedTuple):
    """A "column" or a "number"; or else an operation on the `arity` values before it."""

    kind: str
    value: Any = None
    arity: int = 0


def parse(feature: str, text: str) -> list[Term]:
    """The terms in postfix order. Operators bind as they do in Python."""
    parser = _Parser(feature, text)
    parser.sum()
    parser.expect("")
    return parser.terms


def columns_of(terms: list[Term]) -> list[str]:
    return list(dict.fromkeys(term.value for term in terms if term.kind == "column"))


class _Parser:
    def __init__(self, feature: str, text: str) -> None:
        self.feature, self.text = feature, text
        self.tokens = [(found.lastgroup, found.group()) for found in _TOKEN.finditer(text)]
        self.tokens = [("sign", ""), *reversed(self.tokens)]
        self.terms: list[Term] = []
        self.depth = 0

    def refuse(self, cause: str) -> NoReturn:
        shown = self.text[:_LONGEST_SHOWN] + "..." * (len(self.text) > _LONGEST_SHOWN)
        raise ParameterError(f"The expression for {self.feature!r}, {shown!r}, {cause}")

    def unexpected(self) -> NoReturn:
        token = self.tokens[-1][1]
        if not token:
            self.refuse("ends too early.")
        self.refuse(f"cannot have {token!r} there. {_HINTS.get(token, _GENERAL_HINT)}")

    def take(self, signs: Collection[str]) -> str | None:
        return self.tokens.pop()[1] if self.tokens[-1][1] in signs else None

    def expect(self, sign: str) -> None:
        if self.take([sign]) is None:
            self.unexpected()

    def sum(self) -> None:
        self.product()
        while sign := self.take(("+", "-")):
            self.product()
            self.terms.append(Term(sign, arity=2))

    def product(self) -> None:
        self.factor()
        while sign := self.take(("*", "/", "//", "%")):
            self.factor()
            self.terms.append(Term(sign, arity=2))

    def factor(self) -> None:
        self.depth += 1
        if self.depth > _MOST_NESTED:
            self.refuse(f"is nested more than {_MOST_NESTED} deep. Split it into several features.")
        if sign := self.take(("+", "-")):
            self.factor()
            self.terms += [Term("negate", arity=1)] * (sign == "-")
        else:
            self.atom()
            if self.take(["**"]):
                self.factor()
                self.terms.append(Term("**", arity=2))
        self.depth -= 1

    def atom(self) -> None:
        if self.tokens[-1][0] == "sign":
            self.expect("(")
            self.sum()
            self.expect(")")
            return
        kind, token = self.tokens.pop()
        if kind == "number":
            # A whole number that int64 cannot hold is taken as a float.
            whole = token.isdigit() and len(token) < 20 and int(token) < 2**63
            self.terms.append(Term("number", int(token) if whole else float(token)))
        elif kind == "quoted":
            self.terms.append(Term("column", token[1:-1].replace("``", "`")))
        elif self.take(["("]):
            self.call(token)
        else:
            self.terms.append(Term("column", token))

    def call(self, function: str) -> None:
        if function not in UNARY + FOLDED:
            self.refuse(f"calls {function!r}, but the functions are {', '.join(UNARY + FOLDED)}.")
        self.sum()
        given = 1
        while self.take([","]):
            self.sum()
            self.terms.append(Term(function, arity=2))
            given += 1
        self.expect(")")
        if (given == 1) != (function in UNARY):
            wanted = "one argument" if function in UNARY else "two or more arguments"
            self.refuse(f"must give {function} {wanted}, not {given}.")
        self.terms += [Term(function, arity=1)] * (given == 1)
