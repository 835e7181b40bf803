"""Copies of the tensors that may not share their memory."""

from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

import tvm
from tvm import relax, te

from .. import op
from ..tvm_internals import open_block
from .graph import Graph, Rule, Uses, relax_functions, rewriting_pass
from .storage import FORWARDS, IN_PLACE, Storage, overwritten_by


def _copy(tensor: te.Tensor) -> te.Tensor:
    return te.compute(tensor.shape, lambda *i: tensor(*i), name="copy")


def SeparateStorage(
    writes: list[int], lent: Collection[int], returned: dict[int, int]
) -> tvm.transform.Pass:
    """Copy each tensor that would otherwise share memory with another that lives on.

    Of the results of `main`, the new value of parameter `writes[i]` may be in its memory, and so
    may result `j` if `returned[j]` is that parameter. Any result may be in the memory of a
    parameter that is `lent`, changed and not written. Run it after the last fusion.
    """

    def homes(function: relax.Function, name: str, count: int) -> list[Collection[int]]:
        """For each result, the parameters in whose memory it may be."""
        if name != "main":
            return [overwritten_by(function)] * count
        free = [position for position in lent if position not in writes]
        outputs = range(count - len(writes))
        own = [[*free, *([returned[j]] if j in returned else [])] for j in outputs]
        return [*own, *([position] for position in writes)]

    def own_results(builder: relax.BlockBuilder, name: str, function: relax.Function) -> Any:
        storage = Storage(Uses(builder.get(), function))
        positions = {each: number for number, each in enumerate(function.params)}
        changed = {
            storage.owner(x) for x, v in storage.uses.values.items() if op.name_of(v) == IN_PLACE
        }
        whole = storage.resolved(function.body.body)
        results = list(whole.fields) if isinstance(whole, relax.Tuple) else [function.body.body]
        taken = set()
        with open_block(builder) as close:
            for number, home in enumerate(homes(function, name, len(results))):
                result, owner = results[number], storage.owner(results[number])
                is_output = name != "main" or number < len(results) - len(writes)
                if owner not in positions:
                    is_own = storage.is_new(owner)
                else:
                    is_own = positions[owner] in home and (
                        name != "main" or not is_output or owner in changed
                    )
                if (
                    not (is_own and not (is_output and owner in taken))
                    and op.shape_of(result) is not None
                ):
                    results[number] = builder.emit_te(_copy, result)
                elif is_output:
                    taken.add(owner)
            copies = close()
        if not copies.bindings:
            return function
        body = relax.Tuple(results) if isinstance(whole, relax.Tuple) else results[0]
        body = relax.SeqExpr([*function.body.blocks, copies], body)
        return builder.normalize(
            relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
        )

    def run(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
        functions = [each for _, each in relax_functions(mod)]
        if any(map(overwritten_by, functions)):
            mod = rewriting_pass(
                "OwnArguments", partial(_own_arguments, lru_cache(1)(_storage_in_loops))
            )(mod)
        builder = relax.BlockBuilder(mod)
        for name, function in relax_functions(mod):
            if not function.attrs.get(FORWARDS):
                builder.update_func(name, own_results(builder, name.name_hint, function))
        return builder.get()

    return tvm.transform.module_pass(run, opt_level=0, name="SeparateStorage")


def _storage_in_loops(uses: Uses) -> Storage:
    return Storage(uses, [uses.function.params[i] for i in overwritten_by(uses.function)])


def _own_arguments(
    storage_of: Callable[[Uses], Storage], graph: Graph, builder: relax.BlockBuilder
) -> Rule:
    """A loop gets copies of its first values, unless nothing else needs them."""
    function, storage = graph.uses.function, storage_of(graph.uses)

    def copy_arguments(variable: relax.Var, call: relax.Call) -> relax.Expr | None:
        if not isinstance(call.op, tvm.ir.GlobalVar) or function.attrs.get(FORWARDS):
            return None
        callee, arguments = graph.mod[call.op], list(call.args)
        for position in overwritten_by(callee) if isinstance(callee, relax.Function) else ():
            owner = storage.owner(arguments[position])
            is_kept = owner not in graph.uses.values and owner not in storage.writable
            if is_kept or storage.earlier_readers(arguments[position], variable, True) is None:
                arguments[position] = builder.emit_te(_copy, arguments[position])
        return relax.Call(call.op, arguments)

    return copy_arguments
