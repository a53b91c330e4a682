"""What `check_accuracy` found, as data and in words."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from .formats import printable
from .tables import table

_SHOWN = 10
# More than rounding explains, even in fp8.
_RUINOUS = 0.1


class ModuleError(NamedTuple):
    """Errors are relative, in the 2-norm. They are Inf if a result is not finite, and NaN if unknown.

    `error` is that of the module's output. `own_error` is what its own code adds, without its children's, to
    the inputs that it got. `peak` is the largest magnitude that it takes or hands on in float32.
    """

    module: str
    kind: str
    error: float
    own_error: float
    peak: float


class NonFinite(NamedTuple):
    """The first module whose own code gives "Inf" or "NaN" where float32 eager gives a number."""

    module: str
    value: str


@dataclass(frozen=True, repr=False)
class AccuracyReport:
    """Print it to read it. `_largest` is the largest number of the narrowest type in the run."""

    modules: list[ModuleError]
    first_non_finite: NonFinite | None
    _setting: str
    _largest: float

    @property
    def output_error(self) -> float:
        return next(each.error for each in self.modules if not each.module)

    @property
    def worst(self) -> list[ModuleError]:
        """The modules that add any error, those that add most first."""
        return sorted((x for x in self.modules if x.own_error > 0), key=lambda x: -x.own_error)

    def summary(self) -> dict[str, Any]:
        """A dict that is valid JSON: an error that is not finite is None."""

        def plain(figure: Any) -> Any:
            return None if isinstance(figure, float) and not math.isfinite(figure) else figure

        return {
            "setting": self._setting,
            "output_error": plain(self.output_error),
            "worst_module": next((each.module for each in self.worst), None),
            "first_non_finite": self.first_non_finite and self.first_non_finite._asdict(),
            "modules": [{key: plain(x) for key, x in each._asdict().items()} for each in self.modules],
        }

    def verdict(self) -> str:
        error = self.output_error
        told = "is not finite" if math.isinf(error) else f"has a relative error of {_figure(error)}"
        told = "has no floats to compare" if math.isnan(error) else told
        sentences = [f"With {self._setting}, the output {told}."]
        culprit = self.first_non_finite or next(iter(self.worst), None)
        for row in (each for each in self.modules if culprit and each.module == culprit.module):
            named = f"{_name(row)} ({row.kind})"
            if self.first_non_finite:
                sentences.append(f"The first {self.first_non_finite.value} comes from {named}.")
            else:
                sentences.append(f"The most error, {_figure(row.own_error)}, is added by {named}.")
            if row.own_error > _RUINOUS and row.peak**2 > self._largest:
                what = "Its values" if row.peak > self._largest else "Its values' squares"
                reach = row.peak if row.peak > self._largest else row.peak**2
                sentences.append(
                    f"{what} reach {reach:,.0f}, and the type overflows past {self._largest:,.0f}."
                )
        if len(ruined := [each.kind for each in self.modules if each.own_error > _RUINOUS]) > 1:
            kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(ruined).most_common())
            sentences.append(f"These add an error of more than {_RUINOUS:.0%} each: {kinds}.")
        return "\n".join(map(printable, sentences))

    def __repr__(self) -> str:
        return as_text(self, self.worst[:_SHOWN])


def as_text(report: AccuracyReport, shown: list[ModuleError]) -> str:
    """The verdict, then a table of these modules."""
    rows = [
        (_figure(each.own_error), _figure(each.error), f"{each.peak:,.1f}", each.kind, _name(each))
        for each in shown
    ]
    header = "own error", "error", "peak", "class", "module"
    return report.verdict() + (f"\n\n{table(header, rows, left=header[3:])}" if rows else "")


def _name(row: ModuleError) -> str:
    return row.module or "(top level)"


def _figure(error: float) -> str:
    return "-" if math.isnan(error) else f"{error:.1e}" if error else "0"
