"""Lists of types, for tests."""

from popxl.dtypes import _BY_NAME, dtype

__all__ = ["get_all_dtypes", "get_all_int_dtypes"]


def get_all_dtypes() -> list[dtype]:
    """All but ``bool``."""
    return [own for name, own in _BY_NAME.items() if name != "bool"]


def get_all_int_dtypes(include_signed: bool = True, include_unsigned: bool = True) -> list[dtype]:
    integers = (own for own in get_all_dtypes() if own.is_int)
    return [own for own in integers if (include_signed if own.is_signed else include_unsigned)]
