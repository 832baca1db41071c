"""Just enough of protobuf's encoding to edit a message without copying its large fields."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from google.protobuf.message import DecodeError, Message

from engine.formats.blobs import Bytes

Change = Callable[[memoryview], list[Bytes]]
"""From a submessage to the pieces that take its place."""

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return value, at + shift + 1
    raise DecodeError("a number is cut short")


def delimited_fields(message: memoryview, numbers: Container[int]) -> Iterator[tuple[int, int, int]]:
    """Where each such field starts, where its content starts, and where it ends."""
    end, size, skipped = 0, len(message), None
    while end < size:
        start = end
        # A graph is mostly nodes, whose tag takes a byte and whose length takes one or two.
        if message[start] == skipped and start + 2 < size:
            if (low := message[start + 1]) < 0x80:
                end += 2 + low
                continue
            if (high := message[start + 2]) < 0x80:
                end += 3 + (high << 7 | low - 0x80)
                continue
        tag, at = (message[start], start + 1) if message[start] < 0x80 else _varint(message, start)
        if tag & 7 == _DELIMITED:
            length, at = (message[at], at + 1) if at < size and message[at] < 0x80 else _varint(message, at)
            end = at + length
            if tag >> 3 not in numbers:
                skipped = tag if tag < 0x80 else None
            elif end <= size:
                yield start, at, end
        elif tag & 7 == _VARINT and tag:
            _, end = _varint(message, at)
        elif tag & 7 in _FIXED_SIZES:
            end = at + _FIXED_SIZES[tag & 7]
        else:
            raise DecodeError("a field is of no known kind")
    if end > size:
        raise DecodeError("a field is cut short")


def as_varint(number: int) -> bytes:
    if number < 0x80:
        return number.to_bytes()
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def tag_of(number: int) -> bytes:
    """What a length-delimited field starts with."""
    return as_varint(number << 3 | _DELIMITED)


def as_text(message: Message) -> str:
    """Its encoding with a character for each byte. Nothing in Python joins small pieces as fast as an f-string."""
    return message.SerializeToString().decode("latin-1")


def length_as_text(length: int) -> str:
    return chr(length) if length < 0x80 else as_varint(length).decode("latin-1")


def field_as_text(tag: str, content: str) -> str:
    return f"{tag}{length_as_text(len(content))}{content}"


def tag_as_text(message: type[Message] | Message, name: str) -> str:
    return tag_of(message.DESCRIPTOR.fields_by_name[name].number).decode("latin-1")


def field(number: int, content: Sequence[Bytes]) -> list[Bytes]:
    """A length-delimited field."""
    return [tag_of(number) + as_varint(sum(map(len, content))), *content]


def rewrite(message: memoryview, path: Sequence[int], change: Change) -> list[Bytes]:
    """The message in pieces, with `change` applied to each submessage at a path of field numbers."""
    return changed(message, {path[0]: lambda inner: rewrite(inner, path[1:], change)}) if path else change(message)


def changed(message: memoryview, changes: Mapping[int, Change], least: int = 0) -> list[Bytes]:
    """The message in pieces, with each submessage of `least` bytes or more changed as its field's number says."""
    pieces: list[Bytes] = []
    done = 0
    for start, content, end in delimited_fields(message, changes):
        if end - content >= least:
            number = _varint(message, start)[0] >> 3
            pieces += message[done:start], *field(number, changes[number](message[content:end]))
            done = end
    return [*pieces, message[done:]]


def with_fields(message: memoryview, added: Mapping[int, Sequence[Bytes]]) -> list[Bytes]:
    """The message in pieces, with encoded fields put where their numbers belong."""
    pieces: list[Bytes] = []
    for number in sorted(added):
        later = delimited_fields(message, range(number + 1, 2**29))
        end, _, _ = next(later, (len(message), 0, 0))
        pieces += message[:end], *added[number]
        message = message[end:]
    return [*pieces, message]
