"""Numbers and texts of any size, as bytes."""

_MOST_NUMBER_BYTES = 8


def number(value: int) -> bytes:
    """Seven bits to a byte, the lowest first. The top bit says that another byte follows (LEB128)."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + number(value >> 7)


def sized(data: bytes) -> bytes:
    """`data` after its length."""
    return number(len(data)) + data


def text(value: str) -> bytes:
    return sized(value.encode(errors="replace"))


class Fields:
    """Reads such fields in turn. One that is cut short is a `ValueError`."""

    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    @property
    def left(self) -> int:
        return len(self.data) - self.position

    def take(self, size: int) -> bytes:
        if size > self.left:
            raise ValueError("a field is cut short")
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self) -> int:
        value = 0
        for place in range(_MOST_NUMBER_BYTES):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")

    def sized(self) -> bytes:
        return self.take(self.number())

    def text(self) -> str:
        return self.sized().decode()
