"""Builds a random map together with the tensors of both its sides, which NumPy makes and mapc has no part in.

Each rule starts from the whole tensor and undoes one operation after another, down to the ranks' shares. The values
are small whole numbers, so that casts and arithmetic are exact in both directions.
"""

import itertools
import random

import numpy


class Chain:
    """Some tensors that go through the same operations, and the text of those in forward order."""

    def __init__(self, rng, tensors):
        self.rng, self.tensors, self.operations = rng, tensors, []

    @property
    def shape(self):
        return next(iter(self.tensors.values())).shape

    def undo(self, text, inverse):
        self.operations.insert(0, text)
        self.tensors = {key: inverse(tensor) for key, tensor in self.tensors.items()}

    def divisor(self, length):
        return self.rng.choice([n for n in range(1, length + 1) if length % n == 0])

    def axis(self):
        return self.rng.randrange(len(self.shape))

    def transpose(self):
        a, b = self.rng.sample(range(len(self.shape)), 2)
        self.undo(f"transpose({a}, {b})", lambda tensor: tensor.swapaxes(a, b))

    def reorder(self):
        dim = self.axis()
        blocks = self.divisor(self.shape[dim])
        order = self.rng.sample(range(blocks), blocks)

        def inverse(tensor):
            parts = numpy.split(tensor, blocks, dim)
            return numpy.concatenate([parts[order.index(block)] for block in range(blocks)], dim)

        self.undo(f"reorder(dim={dim}, order={order})", inverse)

    def rearrange(self):
        a, shape = self.divisor(self.shape[0]), self.shape
        text = f'rearrange("(a b) ... -> (b a) ...", a={a})'
        self.undo(text, lambda tensor: tensor.reshape(-1, a, *shape[1:]).swapaxes(0, 1).reshape(shape))

    def reshape(self):
        rows = self.divisor(self.shape[0])
        before = [rows, int(numpy.prod(self.shape)) // rows]
        self.undo(f"reshape(to={list(self.shape)}, from={before})", lambda tensor: tensor.reshape(before))

    def trim(self, dim=None, extra=None):
        dim, extra = self.axis() if dim is None else dim, extra or self.rng.randint(1, 3)
        widths = [(0, extra * (axis == dim)) for axis in range(len(self.shape))]
        text = f"trim(dim={dim}, to={self.shape[dim]}, from={self.shape[dim] + extra})"
        self.undo(text, lambda tensor: numpy.pad(tensor, widths))

    def cast(self):
        after, before = next(iter(self.tensors.values())).dtype, self.rng.choice(["float16", "float32", "float64"])
        self.undo(f'cast("{after}", from="{before}")', lambda tensor: tensor.astype(before))

    def add(self):
        value = self.rng.randint(1, 9)
        self.undo(f"add({value})", lambda tensor: tensor - tensor.dtype.type(value))

    def scale(self):
        self.undo("scale(2)", lambda tensor: tensor / tensor.dtype.type(2))

    def any_of_one_tensor(self):
        kinds = [self.transpose, self.reorder, self.rearrange, self.reshape, self.trim, self.cast, self.add, self.scale]
        for step in self.rng.sample(kinds, self.rng.randint(0, 3)):
            step()

    def over(self, axis, degree):
        """Gives each key a last part, which is its rank on `axis`."""
        dim, groups = self.axis(), self.rng.choice([1, 1, 2])
        distinct = self.rng.choice([degree, degree, 2]) if degree == 4 else degree
        if self.shape[dim] % (groups * distinct):
            self.trim(dim, -self.shape[dim] % (groups * distinct))
        more = f", groups={groups}" * (groups > 1) + f", distinct={distinct}" * (distinct < degree)
        self.operations.insert(0, f"concat(dim={dim}{more}) over {axis}")
        shares = {}
        for (key, tensor), rank in itertools.product(self.tensors.items(), range(degree)):
            own = rank * distinct // degree
            pieces = [numpy.split(group, distinct, dim)[own] for group in numpy.split(tensor, groups, dim)]
            shares[(*key, rank)] = numpy.concatenate(pieces, dim)
        self.tensors = shares

    def over_tp(self, degree):
        self.any_of_one_tensor()
        if self.rng.random() < 0.8:
            self.over("tp", degree)
        else:
            self.operations.insert(0, "same over tp")
            self.tensors = {(*key, rank): tensor for key, tensor in self.tensors.items() for rank in range(degree)}
        self.any_of_one_tensor()

    def text(self):
        return ", ".join(self.operations)


class RandomMap:
    def __init__(self, seed):
        self.rng, self.values = random.Random(seed), numpy.random.default_rng(seed)
        self.tp, self.pp, self.ep = self.rng.randint(1, 4), self.rng.randint(1, 3), self.rng.randint(1, 3)
        self.experts = self.ep * self.rng.randint(1, 2)
        self.whole, self.layout, self.rules = {}, [], []
        self.ranks = {place: {} for place in itertools.product(range(self.pp), range(self.ep), range(self.tp))}
        kinds = [self.plain, self.fused, self.apart, self.named_experts, self.stacked, self.unstacked, self.padded]
        # Both lists call their index `i`, and they differ in length.
        for self.tower, per_stage in (("text", 1), ("vision", 2)):
            self.per_stage, self.spread = per_stage, self.rng.choice(["within", "over"])
            self.layers = range(self.pp * per_stage)
            for kind in self.rng.sample(kinds, 4):
                kind()
            self.dropped()
        self.over_stages()

    def text(self):
        return "\n".join(["layout hf.random:", *self.layout, "mine.random -> hf.random:", *self.rules, ""])

    def random_shape(self):
        return [self.rng.choice([2, 3, 4, 6]) for _ in range(self.rng.randint(2, 3))]

    def declare(self, leaf, shape, with_experts=False):
        """The whole tensors of one kind, by layer and expert."""
        pattern = leaf.replace("{e}", f"{{e in 0..{self.experts}}}")
        self.layout.append(f"  {self.tower}.{{i in 0..{len(self.layers)}}}.{pattern}: {list(shape)}")
        made = {}
        for layer, expert in itertools.product(self.layers, range(self.experts if with_experts else 1)):
            tensor = self.values.integers(-200, 200, shape).astype("float32")
            made[layer, expert] = self.whole[f"{self.tower}.{layer}.{leaf.format(e=expert)}"] = tensor
        return made

    def rule(self, left, right, operations):
        self.rules.append(f"  {self.tower}.{{i {self.spread} pp}}.{left} -> {self.tower}.{{i}}.{right}: {operations}")

    def put(self, layer, leaf, tp, tensor, ep=None):
        stage, local = divmod(layer, self.per_stage)
        for holder in range(self.ep) if ep is None else [ep]:
            self.ranks[stage, holder, tp][f"{self.tower}.{local if self.spread == 'within' else layer}.{leaf}"] = tensor

    def put_all(self, leaf, chain):
        for (layer, _, tp), tensor in chain.tensors.items():
            self.put(layer, leaf, tp, tensor)

    def plain(self):
        chain = Chain(self.rng, self.declare("plain", self.random_shape()))
        chain.over_tp(self.tp)
        self.rule("p", "plain", f"rename, {chain.text()}")
        self.put_all("p", chain)

    def padded(self):
        shape = self.random_shape()
        chain = Chain(self.rng, self.declare("padded", shape))
        for tensor in chain.tensors.values():
            tensor[-1] = 0
        chain.undo(f"pad(dim=0, to={shape[0]}, from={shape[0] - 1})", lambda tensor: tensor[:-1])
        chain.over_tp(self.tp)
        self.rule("short", "padded", chain.text())
        self.put_all("short", chain)

    def fused(self):
        rest, groups = self.random_shape()[1:], self.rng.randint(1, 3)
        sizes = [groups * self.rng.randint(1, 3) for _ in range(2)]
        q, k = (self.declare(leaf, [size, *rest]) for leaf, size in zip("qk", sizes, strict=True))
        tensors = {}
        for key in q:
            pairs = zip(numpy.split(q[key], groups), numpy.split(k[key], groups), strict=True)
            tensors[key] = numpy.concatenate([part for pair in pairs for part in pair])
        chain = Chain(self.rng, tensors)
        chain.over_tp(self.tp)
        self.rule("qk", "{q,k}", f"{chain.text()}, split(dim=0, groups={groups})")
        self.put_all("qk", chain)

    def apart(self):
        rows, *rest = self.random_shape()
        joined = self.declare("gate_up", [2 * rows, *rest])
        halves = {(*key, half): numpy.split(tensor, 2)[half] for key, tensor in joined.items() for half in range(2)}
        chain = Chain(self.rng, halves)
        chain.over_tp(self.tp)
        self.rule("{gate,up}", "gate_up", f"{chain.text()}, concat(dim=0, parts=2)")
        for (layer, _, half, tp), tensor in chain.tensors.items():
            self.put(layer, ["gate", "up"][half], tp, tensor)

    def put_experts(self, left, right, chain, last=""):
        spread = self.rng.choice(["within", "over"])
        self.rule(f"{left}.{{e {spread} ep}}", right, chain.text() + last)
        for (layer, expert, tp), tensor in chain.tensors.items():
            holder, local = divmod(expert, self.experts // self.ep)
            self.put(layer, f"{left}.{local if spread == 'within' else expert}", tp, tensor, holder)

    def named_experts(self):
        chain = Chain(self.rng, self.declare("experts.{e}", self.random_shape(), with_experts=True))
        chain.over_tp(self.tp)
        self.put_experts("local", "experts.{e}", chain)

    def stacked(self):
        shape, dim = self.random_shape(), self.rng.randrange(3)
        stacks = self.declare("stack", [*shape[:dim], self.experts, *shape[dim:]])
        experts = {(layer, e): stack.take(e, dim) for (layer, _), stack in stacks.items() for e in range(self.experts)}
        chain = Chain(self.rng, experts)
        chain.over_tp(self.tp)
        self.put_experts("loose", "stack", chain, f", stack(e, dim={dim})")

    def unstacked(self):
        experts = self.declare("each.{e}", self.random_shape(), with_experts=True)
        stacks = {(layer,): numpy.stack([experts[layer, e] for e in range(self.experts)]) for layer in self.layers}
        chain = Chain(self.rng, stacks)
        chain.over("ep", self.ep)
        chain.over_tp(self.tp)
        self.rule("grouped", "each.{e}", f"{chain.text()}, unstack(e, dim=0)")
        for (layer, ep, tp), tensor in chain.tensors.items():
            self.put(layer, "grouped", tp, tensor, ep)

    def dropped(self):
        self.rules.append(f"  {self.tower}.{{i {self.spread} pp}}.buffer: drop(restore=[1.5, -2])")
        for layer, tp in itertools.product(self.layers, range(self.tp)):
            self.put(layer, "buffer", tp, numpy.array([1.5, -2], "float32"))

    def over_stages(self):
        shape = self.random_shape()
        self.whole["table"] = self.values.integers(-200, 200, shape).astype("float32")
        self.layout.append(f"  table: {shape}")
        chain = Chain(self.rng, {(): self.whole["table"]})
        chain.over("pp", self.pp)
        chain.over_tp(self.tp)
        self.rules.append(f"  table: {chain.text()}")
        for ((stage, tp), tensor), ep in itertools.product(chain.tensors.items(), range(self.ep)):
            self.ranks[stage, ep, tp]["table"] = tensor
