"""How gradients and losses combine."""

import enum


class ReduceOp(str, enum.Enum):  # noqa: UP042 - the public base classes are fixed.
    """A sum or a weighted mean.

    Every `reduction=` takes a member, or its name as a string in any case.

    Examples:
        >>> jaccum.ReduceOp("Mean") is jaccum.ReduceOp.MEAN
        True
    """

    SUM = "sum"
    MEAN = "mean"

    @classmethod
    def _missing_(cls, value: object) -> "ReduceOp":
        for member in cls:
            if isinstance(value, str) and value.lower() == member.value:
                return member
        raise ValueError(
            f"reduction={value!r} is not a reduction. Pass 'mean' or 'sum', or a "
            "member of `jaccum.ReduceOp`."
        )
