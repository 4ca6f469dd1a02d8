"""Runs a chat template in the sandbox that transformers runs it in, without the costs of each call there."""

import functools
from collections.abc import Callable
from typing import Any

from lm_datamodule.base.errors import ConfigError, import_extra


@functools.lru_cache(maxsize=8)
def compiled(source: str) -> Callable[[dict[str, Any]], str]:
    """A function from a template's variables to its text."""
    syntax_error = import_extra("jinja2", "chat").TemplateSyntaxError
    # Its public function copies every message first, which takes as long as the rendering.
    theirs = import_extra("transformers.utils.chat_template_utils", "chat")._compile_jinja_template("").environment
    environment = theirs.overlay()
    environment.getattr = _remembering(theirs)
    try:
        template = environment.from_string(source)
    except syntax_error as error:
        raise ConfigError(f"The chat template is not valid Jinja ({error}). Fix chat_template.") from None
    known = template.globals = dict(template.globals)  # in place of a ChainMap, which each call would go through
    return lambda variables: "".join(template.root_render_func(template.new_context(known | variables, shared=True)))


def _remembering(sandbox: Any) -> Callable[[Any, str], Any]:
    """The sandbox's `getattr`. Once it has let a plain value through, that name on that type needs no more checks."""
    passed: set[tuple[type, str]] = set()
    of_every_dict = set(dir(dict))

    def get(owner: Any, name: str) -> Any:
        if type(owner) is dict and name in owner and name not in of_every_dict:
            return owner[name]
        if (type(owner), name) in passed and not callable(value := getattr(owner, name, get)):
            return value
        value = sandbox.getattr(owner, name)
        if type(value) in (bool, int, str) and value is getattr(owner, name, None):
            passed.add((type(owner), name))
        return value

    return get
