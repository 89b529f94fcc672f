"""A naive float64 reference, which shares no code with the library.

It runs an epilogue's Python source over its own functions. They work on the ranges of `ranges.py`, which states the
rounding model. A new function of the library needs one entry in `namespace`.
"""

import functools
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from support import quantized, ranges
from support.grouping import Grouping
from support.quantized import Operand, Quantizing
from support.ranges import Range, Stored

DENSE = Grouping()
# A value of inputs alone takes the product's positions. One that follows a reduction or heads has its own shape, as in
# NumPy, until it meets the product.
ANY, OWN, PRODUCT = range(3)


def python_function(source, input_names, names):
    """Make a function of (acc, *inputs) from the statements in `source`, with `names` as its globals."""
    scope = dict(names)
    exec(f"def epilogue({', '.join(['acc', *input_names])}):\n{textwrap.indent(source, '    ')}", scope)
    return scope["epilogue"]


def _lift(function):
    """Turn a function of ranges into one of values and numbers."""

    def lifted(*operands):
        values = [x.used() if isinstance(x, Value) else Value(ranges.exactly(x)) for x in operands]
        return Value(function(*(x.range for x in values)), max(x.positions for x in values))

    return lifted


def _with_reflection(function):
    return _lift(function), _lift(lambda a, b: function(b, a))


def _on_integers(function):
    return functools.partial(ranges.discrete, function)


class Value:
    """A range with Python's operators."""

    def __init__(self, allowed, positions=ANY):
        self.range, self.positions = allowed, positions

    def used(self):
        """As an operand."""
        return self

    __add__, __radd__ = _with_reflection(ranges.add)
    __sub__, __rsub__ = _with_reflection(ranges.subtract)
    __mul__, __rmul__ = _with_reflection(ranges.multiply)
    __truediv__, __rtruediv__ = _with_reflection(ranges.divide)
    __pow__, __rpow__ = _with_reflection(ranges.power)
    __floordiv__, __rfloordiv__ = _with_reflection(_on_integers(np.floor_divide))
    __mod__, __rmod__ = _with_reflection(_on_integers(np.remainder))
    __and__, __rand__ = _with_reflection(_on_integers(np.bitwise_and))
    __or__, __ror__ = _with_reflection(_on_integers(np.bitwise_or))
    __xor__, __rxor__ = _with_reflection(_on_integers(np.bitwise_xor))
    __lt__, __gt__ = _with_reflection(functools.partial(ranges.ordered, np.less))
    __le__, __ge__ = _with_reflection(functools.partial(ranges.ordered, np.less_equal))
    __eq__ = _lift(ranges.equal)
    __neg__ = _lift(ranges.negate)
    __abs__ = _lift(ranges.absolute)
    __invert__ = _lift(_on_integers(np.invert))
    __hash__ = None

    def __ne__(self, other):
        return ~(self == other)


minimum = _lift(functools.partial(ranges.extreme, np.minimum))
maximum = _lift(functools.partial(ranges.extreme, np.maximum))
erf = _lift(ranges.erf)


def clamp(x, low, high):
    return minimum(maximum(x, low), high)


def cast(value, dtype, *, rounding="nearest", seed=None):
    convert = {"nearest": ranges.convert, "stochastic": ranges.round_either_way}[rounding]
    return _lift(lambda x: convert(x, dtype))(value)


def quantize(value, dtype, *, scale=None, **options):
    result = quantized.quantize(value.range, dtype, scale=scale and _lift(ranges.real)(scale).range, **options)
    return result if isinstance(result, Quantizing) else Value(result)


@dataclass(frozen=True, eq=False)
class Reduction(Value):
    """As an output it is finished only once the shape of the whole result is known."""

    range: Range
    positions: int
    use: Callable
    combine: Callable
    axis: int | tuple | None
    keepdims: bool
    initial: Range
    per_group: bool

    def used(self):
        return self.use(self)

    def axes(self, rank):
        return list(range(rank)) if self.axis is None else (np.atleast_1d(self.axis) % rank).tolist()

    def shape(self, terms):
        axes = self.axes(len(terms.shape))
        return [1 if i in axes else size for i, size in enumerate(terms.shape) if self.keepdims or i not in axes]

    def finish_each(self, groups):
        initial = self.initial.rearranged(lambda array: np.broadcast_to(array, (len(groups), *self.shape(groups[0]))))
        return ranges.joined(np.stack, [replace(self, initial=initial.at(e)).finish(x) for e, x in enumerate(groups)])

    def finish(self, terms):
        axes, shape = self.axes(len(terms.shape)), self.shape(terms)
        count = math.prod(terms.shape[axis] for axis in axes)

        def in_a_row(first, others):
            others = np.moveaxis(others, axes, range(-len(axes), 0)).reshape(*shape, count)
            return np.concatenate([np.broadcast_to(first, shape)[..., None], others], -1)

        return self.combine(Range(ranges.REAL, *map(in_a_row, self.initial.arrays, terms.arrays)))


def _reducer(use, combine, identity, term=lambda x: x, default_axis=None):
    def reduce(value, axis=default_axis, *, keepdims=False, per_group=False, initial=identity):
        as_real = _lift(ranges.real)
        terms = term(as_real(value))
        return Reduction(terms.range, terms.positions, use, combine, axis, keepdims, as_real(initial).range, per_group)

    return reduce


def absmax(use, value, *arguments, initial=0.0, **options):
    """It is never negative, even of nothing and with a negative initial value."""
    return _reducer(use, ranges.greatest, 0.0, abs)(value, *arguments, initial=maximum(initial, 0.0), **options)


def argmax(whole, value, axis=-1, *, keepdims=False):
    """Anything from the first index that may hold the maximum to the last."""
    terms = ranges.real(whole(value)).rearranged(lambda array: np.moveaxis(array, axis, -1))
    low, high = (np.where(np.isnan(x), np.inf, x) for x in (terms.low, terms.high))
    high, count = np.where(terms.may_be_nan, np.inf, high), low.shape[-1]
    floor, is_after = low.max(-1, keepdims=True), np.arange(count) > low.argmax(-1, keepdims=True)
    may_win = np.where(is_after, (high > floor) | terms.may_be_nan, high >= floor)
    first, last = may_win.argmax(-1), count - 1 - may_win[..., ::-1].argmax(-1)
    index = Range(ranges.INTEGER, first.astype(float), last.astype(float), False)
    return Value(index.rearranged(lambda array: np.expand_dims(array, axis) if keepdims else array), OWN)


def heads(whole, value, size):
    terms = whole(value) if value.used().positions == PRODUCT else value.used().range
    return Value(terms.rearranged(lambda array: array.reshape(*array.shape[:-1], -1, size)), OWN)


def join_heads(value):
    return Value(value.used().range.rearranged(lambda array: array.reshape(*array.shape[:-2], -1)), OWN)


def halves(value):
    width = value.used().range.shape[-1] // 2
    return tuple(_columns(value, part) for part in (slice(width), slice(width, None)))


def pairs(value, n=2):
    return tuple(_columns(value, slice(first, None, n)) for first in range(n))


def _columns(value, part):
    return _lift(lambda x: x.rearranged(lambda array: array[..., part]))(value)


def _join(a, b, axis):
    def join(left, right):
        both = np.stack(np.broadcast_arrays(left, right), axis)
        return both.reshape(*both.shape[:-2], both.shape[-2] * both.shape[-1])

    if a.kind != b.kind and ranges.REAL in (a.kind, b.kind):
        a, b = ranges.real(a), ranges.real(b)
    return Range(max(a.kind, b.kind), *map(join, a.arrays, b.arrays))


def _smooth_steps(coarse):
    return (_lift(functools.partial(function, coarse=coarse)) for function in (ranges.tanh, ranges.sigmoid))


def _activations(coarse):
    tanh, sigmoid = _smooth_steps(coarse)

    def relu(x):
        return maximum(x, 0.0)

    def gelu_tanh(x):
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def swiglu_oai(gate, up, *, limit, alpha=1.702):
        gate = minimum(gate, limit)
        return gate * sigmoid(alpha * gate) * (clamp(up, -limit, limit) + 1)

    return {
        "relu": relu,
        "relu_sq": lambda x: relu(x) * relu(x),
        "gelu": lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))),
        "gelu_tanh": gelu_tanh,
        "silu": lambda x: x * sigmoid(x),
        "glu": lambda gate, up: sigmoid(gate) * up,
        "reglu": lambda gate, up: relu(gate) * up,
        "geglu": lambda gate, up: gelu_tanh(gate) * up,
        "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
        "swiglu_oai": swiglu_oai,
    }


def _spread(allowed, rows, product):
    """Over the whole batch and all the `rows`. A single column is broadcast too, unless a split left it."""
    has_width = allowed.shape and (allowed.shape[-1] != 1 or product[-1] in (2, 4))
    shape = np.broadcast_shapes(allowed.shape, (*rows, 1) if has_width else (*rows, *product[-1:]))
    return allowed.rearranged(lambda array: np.broadcast_to(array, shape))


def namespace(product=(1, 1), grouping=DENSE, *, coarse_activations=False, fast=False):
    """The functions that an epilogue may call on a `product` of that shape, by the library's names."""

    def whole(value):
        return value.range if value.positions == OWN else _spread(value.range, product[:-1], product)

    def use(reduction):
        assert not reduction.per_group, "the reference does not spread a group's result over its rows"
        return Value(_finish(reduction, whole(reduction), grouping)[0], OWN)

    rows, columns = (1, 1, *product)[-2:]
    tanh, sigmoid = _smooth_steps(fast)
    return {
        "exp": _lift(ranges.exp),
        "log": _lift(functools.partial(ranges.of_nonnegative, np.log)),
        "sqrt": _lift(functools.partial(ranges.of_nonnegative, np.sqrt)),
        "rsqrt": _lift(functools.partial(ranges.of_nonnegative, lambda x: 1 / np.sqrt(x))),
        "tanh": tanh,
        "sigmoid": sigmoid,
        "erf": erf,
        "abs": abs,
        "minimum": minimum,
        "maximum": maximum,
        "clamp": clamp,
        "where": _lift(ranges.select),
        "row": lambda: Value(ranges.exactly(np.arange(rows)[:, None]), PRODUCT),
        "column": lambda: Value(ranges.exactly(np.arange(columns)), PRODUCT),
        "cast": cast,
        "quantize": quantize,
        "sum": _reducer(use, ranges.total, 0.0),
        "amax": _reducer(use, ranges.greatest, -math.inf),
        "absmax": functools.partial(absmax, use),
        "argmax": functools.partial(argmax, lambda value: whole(value.used())),
        "heads": functools.partial(heads, whole),
        "join_heads": join_heads,
        "logsumexp": _reducer(use, ranges.log_of_total, -math.inf, default_axis=-1),
        "halves": halves,
        "pairs": pairs,
        "join_halves": _lift(functools.partial(_join, axis=-2)),
        "join_pairs": _lift(functools.partial(_join, axis=-1)),
        **_activations(coarse_activations or fast),
    }


def _finish(value, terms, grouping):
    """Return an output's range, and whether its first axis is the row."""
    if not isinstance(value, Reduction):
        return terms, True
    if value.per_group:
        return value.finish_each(grouping.matrices(terms)), False
    keeps_rows = 0 not in value.axes(len(terms.shape))
    return value.finish(terms if keeps_rows else grouping.live_rows(terms)), keeps_rows


def evaluate(source, a, b, inputs, dtypes, *, fast=False, grouping=DENSE, on_tensor_cores=True):
    """Return the range of each output of an epilogue, once it is stored in its type of `dtypes`."""

    def read(x, rows):
        return Value(x.as_input() if isinstance(x, Operand) else ranges.exactly(grouping.spread(x, rows)))

    @functools.cache
    def results(coarse_activations):
        rows = (1, 1, *acc.shape)[-2]
        names = namespace(acc.shape, grouping, coarse_activations=coarse_activations, fast=fast)
        function = python_function(source, inputs, names)
        values = function(Value(acc, PRODUCT), *(read(x, rows) for x in inputs.values()))
        return values if isinstance(values, tuple) else (values,)

    def stored(index, dtype):
        values = results(dtype != "bool" and ranges.numpy_dtype(dtype).itemsize <= 2)
        value, allowed = values[index], values[index].range
        if getattr(value, "positions", PRODUCT) != OWN:
            others = (x.range.shape[:-1] for x in values if getattr(x, "positions", PRODUCT) != OWN)
            allowed = _spread(allowed, np.broadcast_shapes(acc.shape[:-1], *others), acc.shape)
        allowed, has_rows = _finish(value, allowed, grouping)
        unused = (grouping if has_rows else DENSE).unused_rows(allowed.shape)
        if isinstance(value, Quantizing):
            return value.finish(allowed, unused)
        return Stored.without(ranges.convert(allowed, dtype), unused)

    with np.errstate(all="ignore"):
        a, b = (x if isinstance(x, Operand) else Operand(x) for x in (a, b))
        acc = grouping.product(a, b, functools.partial(quantized.product, fast=fast, on_tensor_cores=on_tensor_cores))
        return [stored(index, dtype) for index, dtype in enumerate(dtypes)]
