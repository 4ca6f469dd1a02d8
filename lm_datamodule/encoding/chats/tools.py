"""Reads the schemas of a record's tools."""

from dataclasses import replace
from typing import Any

from lm_datamodule.base.errors import brief
from lm_datamodule.encoding.chats.messages import BadChat, Call, Message, parsed


def tools_of(value: Any) -> list[Any] | None:
    """Return the tools in the wrapped form that templates take.

    An empty list gives None, since some templates would print their boilerplate for it.
    """
    found = parsed(value, '"tools"') or []
    tools = [parsed(tool, "a tool") for tool in (found if isinstance(found, list) else [found])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadChat(f'"tools" is {brief(found)}, and no list of schemas. Fix the row, or set tools=None.')
    return list(map(_wrap_tool, tools)) or None


def _wrap_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function", tool)
    if not isinstance(function, dict) or "name" not in function:
        return tool  # only its template knows this kind of tool
    schema = {}
    for key, value in function.items():
        if key == "parameters":
            value = parsed(value, '"parameters"')
        schema["parameters" if key == "input_schema" else key] = value
    if function is not tool:
        return tool | {"function": schema}
    if schema.get("type") == "function":
        del schema["type"]
    return {"type": "function", "function": schema}


def without_padding(messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
    """A typed table gives each tool the properties of all, with null for a schema. Drop those, in the calls too."""
    functions = [tool["function"] for tool in tools or () if isinstance(tool.get("function"), dict)]
    schemas = {function.get("name"): function.get("parameters") for function in functions}
    if not any(_trimmed_schema(schema) != schema for schema in schemas.values()):
        return messages, tools

    def trimmed_call(call: Call) -> Call:
        return call._replace(arguments=_trimmed_value(call.arguments, schemas.get(call.name)))

    calls_trimmed = [replace(message, calls=tuple(map(trimmed_call, message.calls))) for message in messages]
    return calls_trimmed, _trimmed_schema(tools)


def _trimmed_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_trimmed_schema, schema))
    if not isinstance(schema, dict):
        return schema
    trimmed = {key: _trimmed_schema(value) for key, value in schema.items()}
    if isinstance(properties := trimmed.get("properties"), dict):
        trimmed["properties"] = {name: inner for name, inner in properties.items() if inner is not None}
    return trimmed


def _trimmed_value(value: Any, schema: Any) -> Any:
    if isinstance(value, list) and isinstance(schema, dict):
        return [_trimmed_value(item, schema.get("items")) for item in value]
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not (isinstance(value, dict) and isinstance(properties, dict)):
        return value
    kept = (name for name, item in value.items() if item is not None or properties.get(name, {}) is not None)
    return {name: _trimmed_value(value[name], properties.get(name)) for name in kept}
