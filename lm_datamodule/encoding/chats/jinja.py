"""Compiles a chat template in the Jinja sandbox that transformers runs it in."""

import functools
from collections.abc import Callable
from typing import Any

from lm_datamodule.base.errors import ConfigError, import_extra


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    """Return a function from a template's variables to its text."""
    syntax_error = import_extra("jinja2", "chat").TemplateSyntaxError
    # The public function of transformers copies every message first, which takes as long as the rendering.
    sandbox = import_extra("transformers.utils.chat_template_utils", "chat")._compile_jinja_template("").environment
    environment = sandbox.overlay()
    environment.getattr = _cached_getattr(sandbox)
    try:
        template = environment.from_string(source)
    except syntax_error as error:
        raise ConfigError(f"The chat template is not valid Jinja ({error}). Fix chat_template.") from None
    template.globals = dict(template.globals)  # a dict is copied for each call far faster than Jinja's ChainMap
    return template.render  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=8)
def names_in(source: str) -> frozenset[str]:
    """Return every word that a template's code could use for a variable, or for a key of a message."""
    sandbox = import_extra("transformers.utils.chat_template_utils", "chat")._compile_jinja_template("").environment
    nodes = import_extra("jinja2.nodes", "chat")
    tree = sandbox.parse(source)
    names = [node.name for node in tree.find_all(nodes.Name)] + [node.attr for node in tree.find_all(nodes.Getattr)]
    return frozenset([*names, *(node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))])


def _cached_getattr(sandbox: Any) -> Callable[[Any, str], Any]:
    """Return the sandbox's `getattr`, without its checks for a key of a dict or for an attribute that has passed them.

    Templates read `message.role` and `loop.index` so often that the checks would slow encoding by up to a third.
    """
    safe_attributes: set[tuple[type, str]] = set()
    dict_attributes = set(dir(dict))

    def get(owner: Any, name: str) -> Any:
        if type(owner) is dict and name in owner and name not in dict_attributes:
            return owner[name]
        if (type(owner), name) in safe_attributes:
            value = getattr(owner, name, None)
            if value is not None and not callable(value):
                return value
        value = sandbox.getattr(owner, name)
        if type(value) in (bool, int, str) and value is getattr(owner, name, None):
            safe_attributes.add((type(owner), name))
        return value

    return get
