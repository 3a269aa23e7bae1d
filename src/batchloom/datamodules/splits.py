"""`Splits`: several named data sets in the place of one."""

from typing import Any


class Splits:
    """Several validation, test or prediction sets, such as `val=Splits(near=a, far=b)`. Each gets its own loader.

    Args:
        **named: The data sets, by the names that their loaders and predictions get.
    """

    # Not a mapping: that is one data set with named columns.

    def __init__(self, **named: Any) -> None:
        if not named:
            raise ValueError("Splits is empty. Name at least one data set, as in Splits(near=data).")
        for name, data in named.items():
            if data is None or isinstance(data, Splits):
                raise TypeError(f"Splits got {data!r} for {name!r}. Give each name one data set.")
        self._named = named

    def __repr__(self) -> str:
        return f"Splits({', '.join(f'{name}=...' for name in self._named)})"


def parts_of(split: Any) -> dict[str | None, Any]:
    """Return a split's data sets by name. A plain split is one data set without a name."""
    return dict(split._named.items()) if isinstance(split, Splits) else {None: split}
