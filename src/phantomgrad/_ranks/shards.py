"""Gather a sharded weight again when a replay needs it, from the shards that the ranks hold.

Ranks replay at their own pace, and one may look closer at something than the others do. So this is
no collective: a rank asks, and the others answer whenever they are waiting themselves.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from phantomgrad._ranks.channel import Channel, Unreachable
from phantomgrad._tape.errors import Abort
from phantomgrad._torch.sharding import Sharded

_RECENT = 2
"""A weight and its bias are read in turn."""


class Gatherer:
    """Asks and answers on one channel."""

    def __init__(self, channel: Channel, held: Mapping[str, Sharded]) -> None:
        self._channel = channel
        self._recent: dict[str, Tensor] = {}
        channel.answer = lambda key: s.shard.detach().to(s.dtype) if (s := held.get(key)) else None

    def whole(self, sharded: Sharded) -> Tensor:
        """The weight's elements in order, on the host."""
        if sharded.key not in self._recent:
            for key in list(self._recent)[: 1 - _RECENT]:
                del self._recent[key]
            try:
                answers = self._channel.ask(sharded.ranks, sharded.key)
            except Unreachable as error:
                raise Abort(f"its weights are sharded, and {error}") from None
            shards = [shard.cpu() for shard in answers if shard is not None]
            if len(shards) < len(answers):
                raise Abort("its weights are sharded, and another rank was not recording")
            filled = [shard for shard in shards if shard.numel()]
            self._recent[sharded.key] = torch.cat(filled or shards, sharded.dim).view(-1)
        return self._recent[sharded.key]
