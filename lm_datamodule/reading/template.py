"""A format string over the columns of a record."""

import string
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from lm_datamodule.base.errors import ConfigError, quoted_option


class Template(NamedTuple):
    """The literal texts, and the names of the fields that stand between them."""

    literals: list[str]
    fields: list[str]

    @classmethod
    def parse(cls, template: str) -> Self:
        literals, fields = [""], []
        try:
            for literal, name, spec, conversion in string.Formatter().parse(template):
                literals[-1] += literal
                if name is not None:
                    if not name or spec or conversion:
                        raise ValueError("a field is a column name and nothing more")
                    fields.append(name)
                    literals.append("")
            if not fields:
                raise ValueError("it names no column")
        except ValueError as error:
            raise ConfigError(
                f'template={quoted_option(template)} cannot be used: {error}. Write it like "Q: {{question}} A:", '
                "and double any other braces."
            ) from None
        return cls(literals, fields)

    def with_literals(self, change: Callable[[str], str]) -> Self:
        return self._replace(literals=list(map(change, self.literals)))

    def fill(self, values: Sequence[Sequence[str]]) -> list[str]:
        """Return a text for each record. `values` has a list for each field."""
        form = "%s".join(literal.replace("%", "%%") for literal in self.literals)
        return [form % fields for fields in zip(*values)]
