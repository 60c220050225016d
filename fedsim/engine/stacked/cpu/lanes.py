"""Vectors of fp32 numbers for compiled loops. LLVM maps them onto whatever registers the CPU has.

Numba would vectorise a long loop by itself, but cannot keep a block of sums in registers, or serve
the 15 numbers of a LeNet window.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

Vector = Any
"""Has `+`, and `*` with a number on the right."""
REGISTER = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 8
"""How many numbers the CPU multiplies at once."""


class _Lanes(types.Type):
    """Numba's type for a vector of so many numbers."""

    def __init__(self, width: int) -> None:
        self.ir = ir.VectorType(ir.FloatType(), width)
        super().__init__(f"lanes{width}")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    """Tells Numba that a vector is one LLVM value."""

    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, lanes.ir)


def _address(context: Any, builder: Any, signature: Any, args: Any, lanes: _Lanes, count: Any = None) -> Any:
    kind = signature.args[0]
    if (kind.dtype, kind.layout) != (types.float32, "C"):
        raise TypeError(f"vectors lie in contiguous fp32 arrays, not in {kind}")
    array = context.make_array(kind)(context, builder, args[0])
    # NUMBA_BOUNDSCHECK=1 covers these as it does ordinary indexing.
    if context.enable_boundscheck:
        index = args[1].type
        end = builder.add(args[1], count or index(lanes.ir.count))
        for place in (args[1], builder.sub(end, index(1))):
            cgutils.do_boundscheck(context, builder, place, array.nitems)
    return builder.bitcast(builder.gep(array.data, [args[1]]), lanes.ir.as_pointer())


def _spread(builder: Any, number: Any, kind: ir.VectorType) -> Any:
    first = builder.insert_element(kind(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), kind.count)(None))


@intrinsic(prefer_literal=True)
def _load(typing: Any, array: Any, at: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, signature.return_type), align=4)

    return _Lanes(width.literal_value)(array, types.intp, width), emit


@intrinsic
def _store(typing: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, vector), align=4)

    return types.none(array, types.intp, vector), emit


@intrinsic
def _store_first(typing: Any, array: Any, at: Any, vector: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        width = vector.ir.count
        numbers = ir.VectorType(ir.IntType(32), width)
        limit = _spread(builder, builder.trunc(args[3], numbers.element), numbers)
        mask = builder.icmp_signed("<", numbers(list(range(width))), limit)
        operands = [
            args[2],
            _address(context, builder, signature, args, vector, args[3]),
            numbers.element(4),
            mask,
        ]
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        name = f"llvm.masked.store.v{width}f32.p0"
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    return types.none(array, types.intp, vector, types.intp), emit


@intrinsic(prefer_literal=True)
def _filled(typing: Any, number: Any, width: Any) -> Any:
    lanes = _Lanes(width.literal_value)
    return lanes(types.float32, width), lambda _, builder, __, args: _spread(builder, args[0], lanes.ir)


@intrinsic
def _if_larger(typing: Any, new: Any, old: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        larger = builder.fcmp_ordered(">", *args[:2])
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.select(builder.or_(larger, is_nan), *args[2:])

    return then(new, old, then, otherwise), emit


@intrinsic
def _plus(typing: Any, left: Any, right: Any) -> Any:
    return left(left, right), lambda _, builder, __, args: builder.fadd(*args, flags=["contract"])


@intrinsic
def _times(typing: Any, vector: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(args[0], _spread(builder, args[1], vector.ir), flags=["contract"])

    return vector(vector, types.float32), emit


def _define(operation: Any, function: Any) -> None:
    overload(operation)(lambda a, b: (lambda a, b: function(a, b)) if isinstance(a, _Lanes) else None)


_define(operator.add, _plus)
_define(operator.iadd, _plus)
_define(operator.mul, _times)

load: Any = _load
"""(array, at, width): so many consecutive numbers. Nothing checks the bounds."""
store: Any = _store
"""(array, at, vector)."""
store_first: Any = _store_first
"""(array, at, vector, count): only so many of its numbers."""
filled: Any = _filled
"""(number, width)."""
if_larger: Any = _if_larger
"""(new, old, then, otherwise), lane by lane. As in torch's pooling, NaN is larger than anything."""
