"""Translates PTX into C++ for `machine.hpp`. It knows the instructions that our kernels and CuPy's own need."""

import re
from functools import cache
from itertools import count

TYPE = r"[usbf](?:8|16|32|64)|bf16|pred"
# The result, from the operands a, b, c and d. Each is read as the instruction's type; capitals are the raw bits.
RESULTS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "rem": "a % b",
    "neg": "-a",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "a ^ (sizeof a > 1 ? ~0ul : 1)",
    "abs": "a <= 0 ? 0 - a : a",
    "min": "a < b || b != b ? a : b",
    "max": "a > b || b != b ? a : b",
    "mul.wide": "s128(a) * b",
    "mul.hi": "s128(a) * b >> 8 * sizeof a",
    "mad": "a * b + c",
    "mad.wide": "s128(a) * b + C",
    "mad.hi": "(s128(a) * b >> 8 * sizeof a) + c",
    "fma": "fused(a, b, c)",
    "selp": "C ? a : b",
    "shl": "u32(B) < 64 ? u64(a) << B : 0",
    "shr": "s128(a) >> (u32(B) < 64 ? u32(B) : 64)",
    "shf.l": "(u64(b) << 32 | a) << (c & 31) >> 32",
    "shf.r": "(u64(b) << 32 | a) >> (c & 31)",
    "bfe": "decltype(a)(u64(a) << 8 * sizeof a - u32(B) - u32(C)) >> 8 * sizeof a - u32(C)",
    "bfi": "b ^ (b ^ u64(a) << u32(C)) & (1ul << u32(D)) - 1 << u32(C)",
    "prmt": "permuted(u64(b) << 32 | a, c)",
    "popc": "__builtin_popcountl(a)",
    "clz": "a ? __builtin_clzl(a) - 64 + 8 * sizeof a : 8 * sizeof a",
    "copysign": "__builtin_copysign(b, a)",
    "rcp": "1 / a",
    "rsqrt": "1 / __builtin_sqrt(a)",
    **{op: f"__builtin_{name}(a)" for op, name in {"sqrt": "sqrt", "ex2": "exp2", "lg2": "log2"}.items()},
    **{op: f"__builtin_{op}(a)" for op in ("sin", "cos", "tanh")},
    "cvt": "a",
    **{
        f"cvt.{op}": f"__builtin_{name}(a)"
        for op, name in {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}.items()
    },
    "cvt.sat": "a > 1 ? 1 : a > 0 ? a : 0",
    "setp.nan": "a != a || b != b",
    "setp.num": "a == a && b == b",
    "setp.ne": "a < b || a > b",
    "setp.neu": "a != b",
    **{f"setp.{op}": f"a {sign} b" for op, sign in {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()},
    **{f"setp.{op}": f"a {sign} b" for op, sign in {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}.items()},
    **{f"setp.{op}u": f"!(a {sign} b)" for op, sign in {"lt": ">=", "le": ">", "gt": "<=", "ge": "<"}.items()},
    "setp.equ": "!(a < b || a > b)",
    **{
        f"testp.{op}": f"__builtin_{name}(a)"
        for op, name in {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}.items()
    },
}
MODES = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}


def translate(ptx):
    ptx = re.sub(
        r"//.*|^\s*\.(version|target|address_size|pragma|loc|file|maxntid|minnctapersm)\b.*", "", ptx, flags=re.M
    )
    ptx = re.sub(r"%(n?(?:tid|ctaid))\.x", r"%\1_x", ptx).replace("%", "R_").replace("$", "L_")
    pieces = re.finditer(r"\s*((?:\.\w+\s+)*\.(?:entry|func)\b[^{;]*[{;]|[{}]|\w+:(?!:)|[^;]*;)", ptx)
    shared_offsets = count(0, 1 << 14)
    return "\n".join(_piece(match[1], shared_offsets) for match in pieces)


@cache
def parameter_sizes(ptx, name):
    """The bytes of each parameter of one kernel."""
    declared = re.search(rf"\.entry\s+{name}\s*\((.*?)\)", ptx.decode(), re.S)[1]
    parameters = re.findall(r"\.[usbf](\d+)[^,\[]*(?:\[(\d+)\])?", declared)
    return [int(bits) // 8 * int(length or 1) for bits, length in parameters]


def _piece(text, shared_offsets):
    if text in ("{", "}", ";") or text.endswith(":"):
        return text + ";" * text.endswith(":")
    if header := re.search(r"\.(?:entry|func)\s*(?:\((.*?)\))?\s*(\w+)\s*(?:\((.*?)\))?", text, re.S):
        names = re.findall(r"(\w+)(?:\[\d+\])?\s*(?:,|$)", f"{header[1] or ''},{header[3] or ''}")
        body = "{" + "".join(f"void* {name} = given[{i}];" for i, name in enumerate(names)) if text[-1] == "{" else ";"
        return f'extern "C" void {header[2]}(void** given){body}'
    text = text.removesuffix(";")
    if registers := re.match(r"\.reg\s*\.\w+\s+(.*)", text, re.S):
        return (
            "u64 "
            + re.sub(r"(\w+)<(\d+)>", lambda m: ",".join(f"{m[1]}{i}" for i in range(int(m[2]))), registers[1])
            + ";"
        )
    if text.startswith("."):
        kind, name, length, values = re.search(
            rf"\.({TYPE})\s+(\w+)(?:\[(\d*)\])?\s*(?:=\s*\{{?([^}}]*))?", text
        ).groups()
        if ".shared" in text:
            return f"enum {{ {name} = {next(shared_offsets)} }};"
        start = f" = {{{values}}}" if values else ""
        return f"alignas(16) {_type('u' + re.sub(r'[a-z]', '', kind))} {name}[{length or 1}]{start};"
    if guarded := re.match(r"@(!?\w+)\s+(.*)", text, re.S):
        return f"if ({guarded[1]}) {{ {_instruction(guarded[2])} }}"
    return _instruction(text)


def _instruction(text):
    name, *rest = text.split(None, 1)
    op, *modifiers = name.split(".")
    operands = re.findall(r"\{.*?\}|\[.*?\]|\(.*?\)|[^,\s]+", rest[0] if rest else "", re.S)
    types = [_type(word) for word in modifiers if re.fullmatch(TYPE, word)]
    if op in ("ret", "bra", "bar", "barrier"):
        return {"ret": "return;", "bra": f"goto {''.join(operands)};"}.get(
            op, "" if "warp" in modifiers else "barrier();"
        )
    if op == "trap" or "cc" in modifiers or op in ("addc", "subc", "madc") or re.search("vprintf|__assertfail", text):
        return "abort();"  # on paths that no test takes
    if op == "shfl" and "bfly" in modifiers:
        return f"{operands[0].partition('|')[0]} = exchanged({_raw(operands[1])}, {operands[2]});"
    if op == "call":
        arguments = [name for group in operands if group[0] == "(" for name in _items(group)]
        return f"{{ void* passed[] = {{{', '.join(arguments)}}}; {next(o for o in operands if o[0] != '(')}(passed); }}"
    if op in ("ld", "st"):
        return _access(op, operands, types[-1].replace("f", "u"), modifiers)
    if op == "cvta":
        offset = f"{'-' if 'to' in modifiers else '+'} u64(shared_memory)" if "shared" in modifiers else ""
        return f"{operands[0]} = {_raw(operands[1])} {offset};"
    if op == "mov":
        return _move(*map(_items, operands), types[0])
    return _arithmetic(op, modifiers, types, operands)


def _access(op, operands, kind, modifiers):
    values, address = operands if op == "ld" else reversed(operands)
    base, _, offset = address[1:-1].partition("+")
    address = f"{_raw(base.strip())} + {offset or 0}"
    address = f"u64(shared_memory) + u32({address})" if "shared" in modifiers else address
    values = _items(values)
    place = f"(char*)({address})" if "param" in modifiers else f"at<{kind}>({address}, {len(values)})"
    form = "{0} = load<{kind}>(place, {1});" if op == "ld" else "store<{kind}>(place, {1}, {2});"
    moves = [form.format(value, i, _raw(value), kind=kind) for i, value in enumerate(values) if value != "_"]
    return f"{{ char* place = {place}; {' '.join(moves)} }}"


def _move(targets, sources, kind):
    """It also packs registers into one, and unpacks them."""
    size = int(re.sub(r"\D", "", kind) or 8)
    narrow, wide = size // len(sources), size // len(targets)
    whole = " | ".join(f"u64(u{narrow}({_raw(source)})) << {i * narrow}" for i, source in enumerate(sources))
    whole = f"({whole}) != 0" if kind == "pred" else whole
    return " ".join(f"{to} = u{wide}(({whole}) >> {i * wide});" for i, to in enumerate(targets) if to != "_")


def _arithmetic(op, modifiers, types, operands):
    target, *sources = operands
    formula = RESULTS[next((f"{op}.{word}" for word in modifiers if f"{op}.{word}" in RESULTS), op)]
    result = "pred" if op in ("setp", "testp") else types[0]
    result = f"{result[0]}{2 * int(result[1:])}" if "wide" in modifiers else result
    flush = "flushed" if "ftz" in modifiers else ""
    named = dict(zip("abcd", sources, strict=False))

    def operand(match):
        bits = _raw(named[match[0].lower()])
        return bits if match[0].isupper() else f"{flush}(as<{types[-1]}>({bits}))"

    value = f"{flush}({result}({re.sub(r'(?<![_a-z0-9])[a-dA-D](?![_a-z0-9])', operand, formula)}))"
    value = f"u64({value})" if result[0] in "us" else f"bits_of({value})"
    mode = next((MODES[word] for word in modifiers if word in MODES), None)
    return f"{target} = " + (f"rounded({mode}, [=] {{ return {value}; }});" if mode else f"{value};")


def _items(operand):
    return re.findall(r"[^,\s{}()]+", operand)


def _type(name):
    return re.sub(r"^b(\d)", r"u\1", name)


def _raw(operand):
    if re.fullmatch(r"0[fd][0-9A-F]{8,}", operand):
        return f"0x{operand[2:]}ul"
    return f"u64({operand})"
