"""Keep count of the parameters for which each link of the chain has been proved."""

import enum
from collections.abc import Callable, Iterable, Mapping

from phantomgrad._watch.parameters import TrackedParameter


class Link(enum.StrEnum):
    """The links of the chain from the logged loss to the next step's weights."""

    LOG = "log"
    GRADIENT = "gradient"
    RANKS = "ranks"
    OPTIMIZER = "optimizer"
    UPDATE = "update"
    WEIGHTS = "weights"


class Coverage:
    def __init__(self, name: Callable[[TrackedParameter], str]) -> None:
        self._name = name
        self._trained: dict[str, None] = {}
        self._masters: dict[str, set[str]] = {}
        """For each master, the weights that are copied from it."""
        self._proved: dict[Link, set[str]] = {}
        self._disproved: dict[Link, set[str]] = {}

    def trains(self, parameters: Iterable[TrackedParameter]) -> None:
        """Count these among the parameters on which each link is to be proved."""
        self._trained |= dict.fromkeys(map(self._name, parameters))

    def trains_through(self, masters: Iterable[TrackedParameter], weight: TrackedParameter) -> None:
        """Count one of the model's weights in the place of the masters that it is copied from."""
        for master in masters:
            self._masters.setdefault(self._name(master), set()).add(self._name(weight))
        self.trains([weight])

    def is_master(self, parameter: TrackedParameter) -> bool:
        return parameter.name in self._masters

    def prove(self, link: Link, parameters: Iterable[TrackedParameter] = ()) -> None:
        """Say that a link was checked on these parameters. For `RANKS`, also that it applies.

        An alarm of a rule with that `link` takes the parameters that it names out again.
        """
        self._proved.setdefault(link, set()).update(map(self._name, parameters))

    def disprove(self, link: Link, names: Iterable[str]) -> None:
        """Say that a link does not hold for these parameters, though no alarm here says so."""
        self._disproved.setdefault(link, set()).update(names)

    def disproved(self, link: Link) -> set[str]:
        return self._disproved.get(link, set())

    def shares(
        self, broken: Mapping[Link, set[str]]
    ) -> tuple[dict[str, float], dict[str, tuple[str, ...]]]:
        """For each link, the share of trained parameters that it holds for, and the others."""
        shares, unproved = {}, dict[str, tuple[str, ...]]()
        # A weight that no optimizer holds is known only from the alarm about it.
        names = self._trained | dict.fromkeys(sorted(broken.get(Link.UPDATE, ())))
        trained = [name for name in names if name not in self._masters]
        for link in Link:
            if trained and (link is not Link.RANKS or link in self._proved):
                faulty = broken.get(link, set()) | self.disproved(link)
                faulty = faulty.union(*(self._masters.get(name, ()) for name in faulty))
                proved = self._proved.get(link, set()) - faulty
                rest = tuple(name for name in trained if name not in proved)
                shares[link.value] = 1 - len(rest) / len(trained)
                unproved |= {link.value: rest} if rest else {}
        return shares, unproved
