"""What every message on the wire has in common."""

from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel


class Message(BaseModel):
    """camelCase on the wire, snake_case in Python. An unknown field is an error."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_choices_in_any_case(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name, choices in _choices(cls).items():
                if isinstance(given := data.get(name), str):
                    data = data | {name: choices.get(given.lower(), given)}
        return data


@cache
def _choices(message: type[Message]) -> dict[str, dict[str, str]]:
    return {
        field.alias or name: {str(choice).lower(): choice for choice in get_args(field.annotation)}
        for name, field in message.model_fields.items()
        if get_origin(field.annotation) is Literal
    }
