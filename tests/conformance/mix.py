"""A seeded mix of every kind of call, from several processes of one workload."""

from tests.native.support.process import OUT_OF_MEMORY

COUNTED_WAYS = [
    *("alloc", "managed", "pitched", "async", "async_ptsz", "pool", "virtual", "mapped"),
]
WAYS = [
    *COUNTED_WAYS,
    *("array", "array3d", "mipmap"),
    *("graph", "graph_kept", "graph_upload", "graph_uploaded_at_once"),
]
GROWTHS = ["module", "library", "local_memory", "stack"]
PAGE = 2 << 20


class Mix:
    """`start` gives a new process, and `kill` ends one."""

    def __init__(self, chance, start, kill, ways=WAYS, growths=GROWTHS, cards=1):
        self.chance, self.ways, self.growths, self.cards = chance, ways, growths, cards
        self._start, self._kill = start, kill
        self.held = {}
        self.outcomes = set()

    def managed_mib(self, card=0):
        return sum(mib for held in self.held.values() for _, on, mib in held if on == card)

    def step(self):
        """Returns the card on which it was granted an allocation or a context, if it was."""
        while len(self.held) < 3:
            self.held[self._start()] = []
        chance = self.chance
        process, card = chance.choice(list(self.held)), chance.randrange(self.cards)
        held, roll = self.held[process], chance.random()
        size = chance.choice(
            [1, 70_000, (1 << 20) + 1, 3 << 20, *[chance.randrange(400 << 20) + 1] * 3]
        )
        if roll < 0.03:
            self._kill(process)
            del self.held[process]
            self.outcomes.add("killed")
        elif process(f"retain({card})") < 0:
            self.outcomes.add("no context")
        elif roll < 0.3 and held:
            undo, on, _ = held.pop(chance.randrange(len(held)))
            assert process(f"retain({on}) and run({undo})") == []
        elif roll < 0.38 and self.growths:
            assert process(f"grow({chance.choice(self.growths)!r}, {size // 4 + 1})") == 0
        elif roll < 0.40:
            assert process("in_forked_child(lambda: 1)") == "1"
        elif roll < 0.41:
            process("start_again()")
            process("0")
            held.clear()
        elif roll < 0.44:
            return self._share(process, card, size)
        elif roll < 0.48:
            return self._note("context", self._extra_context(process, card), held, card)
        else:
            way = chance.choice(self.ways)
            # How small managed allocations share pages is the driver's secret.
            size = -(-size // PAGE) * PAGE if way == "managed" else size
            return self._note(way, process(f"take({way!r}, {size}, {card})"), held, card, size)
        return None

    def _share(self, owner, card, size):
        guest = next(each for each in self.held if each is not owner)
        undo = owner(f"take('alloc', {size}, {card})")
        if undo != OUT_OF_MEMORY and guest(f"retain({card})") > 0:
            name = owner(f"export_pointer({undo[0][1]})")
            assert guest(f"call('cuIpcCloseMemHandle', import_pointer({name!r}))") == 0
        return self._note("shared", undo, self.held[owner], card)

    def _extra_context(self, process, card):
        made, end = ("create", "cuCtxDestroy_v2")
        if self.growths and self.chance.random() < 0.5:
            made, end = ("green", "cuGreenCtxDestroy")
        context = process(f"{made}({card})")
        return context if context < 0 else [(end, context)]

    def _note(self, way, undo, held, card, size=0):
        if undo == OUT_OF_MEMORY:
            self.outcomes.add("refused")
            return None
        assert isinstance(undo, list), (way, undo)
        self.outcomes.add(way)
        held.append((undo, card, size >> 20 if way == "managed" else 0))
        return card
