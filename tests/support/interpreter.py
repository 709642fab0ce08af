"""A back end that is not part of the library: it interprets programs with the arrays' own namespace."""

import numpy as np

from trackopt.backends.ir.trace import OPERATIONS


class Interpreter:
    name = "interpreter"

    def why_unsupported(self, adapter, arrays):
        if adapter.name not in ("numpy", "array_api_strict"):
            return f"the interpreter does not know {adapter.name}"
        if any(adapter.dtype_name(array) not in ("float32", "float64") for array in arrays):
            return "the interpreter has no codecs"
        return None

    def compile(self, task):
        return Interpreted(task)

    def wait_for(self, sums):
        return [wait() for wait in sums]


class Interpreted:
    def __init__(self, task):
        self.task = task

    def bind(self, arrays, addresses, scalars, idle):
        """It computes everything now, so that what is left cannot fail and may be repeated."""
        program, adapter, writes, sums = self.task.signature.program, self.task.adapter, [], []
        for tensor, places in enumerate(self.task.places):
            if tensor in idle:
                sums += [0.0] * len(program.sums)
                continue
            loaded, stored = ([arrays[at] for at in own] for own in np.split(places, [len(program.loads)]))
            shape = self.task.layouts[tensor][0].shape
            values = self.evaluate(loaded, scalars if isinstance(scalars, list) else scalars[tensor].tolist())
            writes += [
                (array, adapter.copy(values[node])) for array, (_, node) in zip(stored, program.stores, strict=True)
            ]
            for _, *factors in program.sums:
                a, b = (adapter.cast(values[node], "float64") for node in factors)
                sums.append(float(adapter.xp.sum(adapter.xp.broadcast_to(a * b, shape))))
        return lambda: [adapter.write(*pair) for pair in writes], (lambda: sums) if program.sums else None

    def evaluate(self, loaded, scalars):
        (program, dtype, _, _), adapter, values = self.task.signature, self.task.adapter, []
        with np.errstate(all="ignore"):
            for op, *operands in program.nodes:
                if op == "load":
                    values.append(adapter.cast(loaded[program.loads.index(operands[0])], dtype))
                elif op == "scalar":
                    values.append(adapter.xp.asarray(float(scalars[operands[0]]), dtype=adapter.dtype(dtype)))
                else:
                    assert op in OPERATIONS
                    values.append(getattr(adapter.xp, op)(*[values[node] for node in operands]))
        return values
