"""Writes a program as CUDA C++: for `cupy.ElementwiseKernel`, and as a kernel over many tensors.

Half-precision values travel as their 16 bits, so that the source needs no header.
"""

from typing import NamedTuple

from trackopt.backends.arrays.layout import BLOCK, CODES, HALF, INDEX_PERIOD
from trackopt.backends.ir.expressions import COMMON_EXPRESSIONS
from trackopt.backends.ir.signature import Signature
from trackopt.backends.ir.trace import LIBM, LIBM_BINARY, Program

THREADS = 256
RESIDENT_BLOCKS = 4  # of a kernel with codes, on each multiprocessor; that leaves a thread 64 registers
WIDTH = 4  # elements in one load
OPTIONS = ("--fmad=false",)  # a fused multiply-add rounds differently from every other path

STORED_AS = {"float64": "float64", "float32": "float32", "float16": "uint16", "bfloat16": "uint16"}
STORED_AS |= {dtype: dtype for dtype in (*CODES, "int64", "int32", "bool")}
_C_TYPE = {"float64": "double", "float32": "float", "uint16": "unsigned short"}
_C_TYPE |= {"int16": "short", "int8": "signed char", "uint8": "unsigned char", "bool": "bool"}
_EXPRESSIONS = {
    **COMMON_EXPRESSIONS,
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_xor": "{0} != {1}",
    "where": "{0} ? {1} : {2}",
    "word_add": "(int)((unsigned){0} + {1})",
    "word_subtract": "(int)((unsigned){0} - {1})",
    "word_multiply": "(int)((unsigned){0} * {1})",
    "word_and": "{0} & {1}",
    "word_or": "{0} | {1}",
    "word_left": "(int)((unsigned){0} << {1})",
    "word_right": "{0} >> {1}",
    "word_maximum": "max({0}, {1})",
    "word_minimum": "min({0}, {1})",
    "word_less": "{0} < {1}",
    "word_where": "{0} ? {1} : {2}",
    "bits": "__float_as_int((float){0})",
    "real": "({real})__int_as_float({0})",
    "whole": "(int){0}",
    "index": "index",
    "abs": "fabs{f}({0})",
    **{name: name + "{f}({0})" for name in ("sqrt", *LIBM)},
    **{name: name + "{f}({0}, {1})" for name in LIBM_BINARY},
}

FLOAT16 = r"""
__device__ inline float from_float16(unsigned short bits) {
  float value; asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits)); return value;
}
__device__ inline unsigned short to_float16(float value) {
  unsigned short bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); return bits;
}
"""
_BFLOAT16 = """
__device__ inline float from_bfloat16(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }
__device__ inline unsigned short to_bfloat16(float rounded) { return __float_as_uint(rounded) >> 16; }
"""

# A thread takes the same elements whether or not a wide load is possible, so alignment changes no sum.
_MULTI_TENSOR = """
template <typename T> struct Pack {{ T at[{width}]; }};

// Packs move as CUDA's own vector types; as structs, the compiler would store them an element at a time.
template <int bytes> struct Word {{ using type = uint4; }};
template <> struct Word<8> {{ using type = uint2; }};
template <> struct Word<4> {{ using type = unsigned; }};

template <typename T> __device__ inline Pack<T> load(const T* from) {{
  using W = typename Word<sizeof(Pack<T>)>::type;
  W words[sizeof(Pack<T>) / sizeof(W)];
  for (unsigned j = 0; j < sizeof words / sizeof(W); ++j) words[j] = __ldca((const W*)from + j);
  Pack<T> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}}
template <typename T> __device__ inline void store(T* to, const Pack<T>& pack) {{
  using W = typename Word<sizeof(Pack<T>)>::type;
  W words[sizeof(Pack<T>) / sizeof(W)];
  memcpy(words, &pack, sizeof pack);
  for (unsigned j = 0; j < sizeof words / sizeof(W); ++j) __stwb((W*)to + j, words[j]);
}}
template <typename T> __device__ inline bool is_aligned(const T* array) {{
  return (unsigned long long)array % sizeof(typename Word<sizeof(Pack<T>)>::type) == 0;
}}

// `table` is Chunks.table, then a row of addresses for each tensor, then the rows of scalars.
extern "C" __global__ void __launch_bounds__({bounds})
trackopt_many(const long long* table, long long scalar_stride, double* partials) {{
  const long long tensors = table[0], chunk = blockIdx.x;
  const long long *first = table + 1, *sizes = first + tensors + 1;
  long long tensor = 0;
  for (long long above = tensors; above - tensor > 1;) {{
    const long long middle = (tensor + above) / 2;
    if (first[middle] <= chunk) tensor = middle; else above = middle;
  }}
  const long long* arrays = sizes + tensors + tensor * {n_arrays};
  const double* scalars = (const double*)(sizes + tensors + tensors * {n_arrays}) + tensor * scalar_stride;
  const long long start = (chunk - first[tensor]) * {chunk};
  const long long stop = sizes[tensor] < start + {chunk} ? sizes[tensor] : start + {chunk};
  {declare}
  {loop}
  {reduce}
}}
"""
_LOOP = """long long at = start + threadIdx.x * {width};
  if ({aligned})
    for (; at + {width} <= stop; at += {threads} * {width}) {{
      {load}
      #pragma unroll
      for (int lane = 0; lane < {width}; ++lane) element({packed});
      {store}
    }}
  for (; at < stop; at += {threads} * {width})
    for (long long one = at; one < at + {width} && one < stop; ++one) element({single});"""

# Neighbouring threads hold a block, so all of them take each turn, with `count` elements or none. The first calls
# of `element` only find the block's maxima; the compiler keeps what they computed for the second ones.
# Whole turns have a loop of their own: with no branch around them, a turn's loads are all under way together.
_BLOCKED_LOOP = """long long turn = start;
  if ({aligned})
    for (; turn + {threads} * {width} <= stop; turn += {threads} * {width}) {whole_turn}
  for (; turn < stop; turn += {threads} * {width}) {any_turn}"""
_TURN = """{{
    const long long at = turn + threadIdx.x * {width};
    const int count = {count};
    {load}
    {maxima}
    #pragma unroll
    for (int lane = 0; lane < {width}; ++lane) if (lane < count) element({packed});
    {store}
  }}"""
_MAXIMA = """int own[{n}], top[{n}] = {{}};
    #pragma unroll
    for (int lane = 0; lane < {width}; ++lane) {{
      element({packed});
      for (int j = 0; j < {n}; ++j) if (lane < count) top[j] = max(top[j], own[j]);
    }}
    for (int j = 0; j < {n}; ++j)
      for (int apart = 1; apart < {block} / {width}; apart *= 2)
        top[j] = max(top[j], __shfl_xor_sync(~0u, top[j], apart));"""
_LOAD_PACK = "pack{i} = load(array{i} + at);"
_STORE_PACK = "store(array{i} + at, pack{i});"
_LOAD_LANES = "for (int lane = 0; lane < {width}; ++lane) pack{i}.at[lane] = lane < count ? array{i}[at + lane] : 0;"
_STORE_LANES = "for (int lane = 0; lane < {width}; ++lane) if (lane < count) array{i}[at + lane] = pack{i}.at[lane];"

# A fixed tree, not atomics, so that every run gives the same bits. The sums take turns, so any number of them fit.
_SHARED = "__shared__ double shared[{threads}];"
_REDUCE = """
  shared[threadIdx.x] = sum{i};
  for (int half = {threads} / 2; half > 0; half /= 2) {{
    __syncthreads();
    if (threadIdx.x < half) shared[threadIdx.x] += shared[threadIdx.x + half];
  }}
  if (threadIdx.x == 0) partials[chunk * {n_sums} + {i}] = shared[0];
  __syncthreads();"""


class ElementwiseSource(NamedTuple):
    """The arguments of `cupy.ElementwiseKernel`."""

    in_params: str
    out_params: str
    operation: str
    preamble: str


def chunk_size(signature: Signature) -> int:
    """Values for one block. Sums take more, so that there are fewer partial sums to read back."""
    return THREADS * WIDTH * (32 if signature.program.sums else 4)


def elementwise_source(signature: Signature) -> ElementwiseSource:
    real = "float64" if signature.double else "float32"
    inputs = [(STORED_AS[dtype], f"in{i}") for i, dtype in enumerate(signature.loads)]
    inputs += [(real, f"k{i}") for i in range(signature.program.n_scalars)]
    outputs = [(STORED_AS[dtype], f"out{i}") for i, dtype in enumerate(signature.stores)]
    return ElementwiseSource(
        ", ".join(["bool is_live", *map(" ".join, inputs)]),
        ", ".join(map(" ".join, outputs)),
        f"if (is_live) element({', '.join(name for _, name in (*inputs, *outputs))})",
        _element(signature),
    )


def numbers_source(program: Program, flags: frozenset[str]) -> ElementwiseSource:
    """For a program that derives a step's numbers."""
    scalars = [f"k{i}" for i in range(program.n_scalars)]
    results = [f"out{i}" for i in range(len(program.stores))]
    dtypes = tuple("bool" if name in flags else "float64" for name, _ in program.stores)
    return ElementwiseSource(
        ", ".join(f"float64 {name}" for name in scalars),
        ", ".join(map(" ".join, zip(dtypes, results, strict=True))),
        f"element({', '.join([*scalars, *results])})",
        _element(Signature(program, "float64", (), dtypes)),
    )


def multi_tensor_source(signature: Signature) -> str:
    real = "double" if signature.double else "float"
    types = [_C_TYPE[STORED_AS[dtype]] for dtype in (*signature.loads, *signature.stores)]
    every = range(len(types))
    scalars, sums = range(signature.program.n_scalars), range(len(signature.program.sums))
    declare = [
        *(f"{types[i]}* const array{i} = ({types[i]}*)arrays[{i}];" for i in every),
        *(f"const {real} k{i} = scalars[{i}];" for i in scalars),
        *(f"double sum{i} = 0;" for i in sums),
    ]
    write_loop = _blocked_loop if signature.program.is_blocked else _loop
    reduce = "".join(_REDUCE.format(i=i, n_sums=len(sums), threads=THREADS) for i in sums)
    return _element(signature) + _MULTI_TENSOR.format(
        width=WIDTH,
        bounds=f"{THREADS}, {RESIDENT_BLOCKS}" if signature.program.is_blocked else THREADS,
        chunk=chunk_size(signature),
        n_arrays=len(types),
        declare="\n  ".join(declare),
        loop=write_loop(signature, types),
        reduce=_SHARED.format(threads=THREADS) + reduce if sums else "",
    )


def _arguments(signature: Signature, arrays: list[str]) -> str:
    """Those of a call of `element`, from an expression for each array's element."""
    program, n_loads = signature.program, len(signature.loads)
    scalars = [f"k{i}" for i in range(program.n_scalars)]
    sums = [f"sum{i}" for i in range(len(program.sums))]
    return ", ".join([*arrays[:n_loads], *scalars, *arrays[n_loads:], *sums])


def _loop(signature: Signature, types: list[str]) -> str:
    every, n_loads = range(len(types)), len(signature.loads)
    load = [f"Pack<{types[i]}> " + _LOAD_PACK.format(i=i) for i in every[:n_loads]]
    load += [f"Pack<{types[i]}> pack{i};" for i in every[n_loads:]]
    return _LOOP.format(
        width=WIDTH,
        threads=THREADS,
        aligned=" && ".join(f"is_aligned(array{i})" for i in every),
        load="\n      ".join(load),
        packed=_arguments(signature, [f"pack{i}.at[lane]" for i in every]),
        single=_arguments(signature, [f"array{i}[one]" for i in every]),
        store="\n      ".join(_STORE_PACK.format(i=i) for i in every[n_loads:]),
    )


def _blocked_loop(signature: Signature, types: list[str]) -> str:
    return _BLOCKED_LOOP.format(
        width=WIDTH,
        threads=THREADS,
        aligned=" && ".join(
            f"is_aligned(array{i})" for i, per_block in enumerate(signature.per_block) if not per_block
        ),
        whole_turn=_turn(signature, types, is_whole=True),
        any_turn=_turn(signature, types, is_whole=False),
    )


def _turn(signature: Signature, types: list[str], is_whole: bool) -> str:
    load_form, store_form = (_LOAD_PACK, _STORE_PACK) if is_whole else (_LOAD_LANES, _STORE_LANES)
    load, store, arrays = [], [], []
    for i, is_per_block in enumerate(signature.per_block):
        is_loaded = i < len(signature.loads)
        if is_per_block:
            arrays.append(f"one{i}")
            load.append(f"{types[i]} one{i} = 0;")
            if is_loaded:
                load.append(f"if (count > 0) one{i} = array{i}[at / {BLOCK}];")
            else:
                store.append(f"if (count > 0 && at % {BLOCK} == 0) array{i}[at / {BLOCK}] = one{i};")
        else:
            arrays.append(f"pack{i}.at[lane]")
            load.append(f"Pack<{types[i]}> pack{i};")
            if is_loaded:
                load.append(load_form.format(i=i, width=WIDTH))
            else:
                store.append(store_form.format(i=i, width=WIDTH))
    n_maxima = sum(op == "block_max" for op, *_ in signature.program.nodes)
    packed = f"{_arguments(signature, arrays)}, (at + lane) & {INDEX_PERIOD - 1}"
    if n_maxima:
        packed += ", own, top"
    return _TURN.format(
        width=WIDTH,
        count=WIDTH if is_whole else f"stop - at < {WIDTH} ? stop - at : {WIDTH}",
        load="\n    ".join(load),
        maxima=_MAXIMA.format(n=n_maxima, width=WIDTH, block=BLOCK, packed=packed) if n_maxima else "",
        packed=packed,
        store="\n    ".join(store),
    )


def _element(signature: Signature) -> str:
    """The device function that both kernels call. It takes its inputs by value, so outputs may alias them."""
    program = signature.program
    real, suffix = ("double", "") if signature.double else ("float", "f")

    def convert(direction: str, dtype: str, value: str) -> str:
        return f"{direction}_{dtype}({value})" if dtype in HALF else value

    lines, n_maxima = [], 0
    for index, (op, *operands) in enumerate(program.nodes):
        if op == "load":
            position = program.loads.index(operands[0])
            dtype = signature.loads[position]
            c_type = "int" if dtype in CODES else real
            value = f"({c_type})" + convert("from", dtype, f"in{position}")
        elif op == "word":
            value = f"(int){operands[0]}"
        elif op == "block_max":
            lines.append(f"own[{n_maxima}] = v{operands[0]};")
            value = f"top[{n_maxima}]"
            n_maxima += 1
        elif op == "scalar":
            value = f"k{operands[0]}"
        else:
            value = _EXPRESSIONS[op].format(*(f"v{i}" for i in operands), f=suffix, real=real)
        lines.append(f"const auto v{index} = {value};")
    for i, ((_, node), dtype) in enumerate(zip(program.stores, signature.stores, strict=True)):
        lines.append(f"out{i} = {convert('to', dtype, f'v{node}')};")
    lines += [f"sum{i} += (double)v{a} * (double)v{b};" for i, (_, a, b) in enumerate(program.sums)]
    parameters = [
        *(f"{_C_TYPE[STORED_AS[dtype]]} in{i}" for i, dtype in enumerate(signature.loads)),
        *(f"{real} k{i}" for i in range(program.n_scalars)),
        *(f"{_C_TYPE[STORED_AS[dtype]]}& out{i}" for i, dtype in enumerate(signature.stores)),
        *(f"double& sum{i}" for i in range(len(program.sums))),
    ]
    if program.is_blocked:
        parameters.append("int index")
    if n_maxima:
        parameters += ["int* own", "const int* top"]
    body = "\n  ".join(lines)
    return f"{FLOAT16}{_BFLOAT16}\n__device__ __forceinline__ void element({', '.join(parameters)}) {{\n  {body}\n}}\n"
