"""translate_ptx.py FILE: prints its kernels as C++ functions, which `grid.h` runs one thread at a time.

A register is an unsigned integer of its width, and each instruction reads it as its own type. It knows the
instructions that the kernels need, and stops at any other.
"""

import re
import sys
from pathlib import Path

TYPES = {"pred": "bool", "f16": "_Float16", "f32": "float", "f64": "double"}
for width in (8, 16, 32, 64):
    TYPES |= {f"b{width}": f"uint{width}_t", f"u{width}": f"uint{width}_t", f"s{width}": f"int{width}_t"}
SPECIAL_REGISTERS = {"%tid.x": "thread", "%ctaid.x": "block"}

# By opcode without its type. All sources have that type.
EXPRESSIONS = {
    "mov": "{0}",
    "cvta.to.global": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "abs": "canonical(std::abs({0}))",
    "min": "std::min({0}, {1})",
    "max": "std::max({0}, {1})",
    "mul.lo": "{0} * {1}",
    "mad.lo": "{0} * {1} + {2}",
    "mul.hi": "(__int128){0} * {1} >> 8 * sizeof({0})",
    "add.rn": "canonical({0} + {1})",
    "sub.rn": "canonical({0} - {1})",
    "mul.rn": "canonical({0} * {1})",
    "div.rn": "canonical({0} / {1})",
    "fma.rn": "canonical(std::fma({0}, {1}, {2}))",
    "rcp.rn": "canonical(1 / {0})",
    "div": "{0} / {1}",
    "rem": "{0} % {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "invert({0})",
    "shl": "shift_left({0}, {1})",
    "shr": "shift_right({0}, {1})",
    "shf.l.wrap": "(((uint64_t){1} << 32 | {0}) << ({2} & 31)) >> 32",
    "bfi": "insert_bits({0}, {1}, {2}, {3})",
    "prmt": "permute_bytes({0}, {1}, {2})",
    "selp": "{2} ? {0} : {1}",
}
COMPARISONS = {
    "eq": "{0} == {1}",
    "ne": "{0} < {1} || {0} > {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "nan": "{0} != {0} || {1} != {1}",
    "num": "{0} == {0} && {1} == {1}",
}


def name(operand):
    if re.fullmatch(r"0[fd][0-9A-F]+", operand):
        return f"0x{operand[2:]}ull"
    return SPECIAL_REGISTERS.get(operand, operand.replace("%", "").replace("$", ""))


def read(operand, kind):
    return f"as<{TYPES[kind]}>({name(operand)})"


def write(operand, kind, value):
    return f"{name(operand)} = bits(({TYPES[kind]})({value}));"


def access(words, operands):
    """A load or a store, of one value or of a vector, which has to be aligned as a whole."""
    action, space, kind = words[0], words[1], words[-1]
    registers, address = operands if action == "ld" else reversed(operands)
    registers, address = [word.strip() for word in registers.strip("{}").split(",")], name(address.strip("[]"))
    if space == "param":
        return write(registers[0], kind, address)
    vector = f"std::array<{TYPES[kind]}, {len(registers)}>"
    if action == "st":
        values = ", ".join(read(register, kind) for register in registers)
        return f"store_{space}({address}, {vector}{{{values}}});"
    writes = " ".join(write(register, kind, f"loaded[{index}]") for index, register in enumerate(registers))
    return f"auto loaded = load_{space}<{vector}>({address}); {writes}"


def statement(opcode, operands, line):
    words = opcode.split(".")
    stem, kind = ".".join(words[:-1]), words[-1]
    if opcode == "ret":
        return "return;"
    if opcode in ("bra", "bra.uni"):
        return f"goto {name(operands[0])};"
    if opcode == "bar.sync" and operands == ["0"]:
        return f"barrier({line});"
    if re.fullmatch(r"(ld|st)\.(param|global|shared)(\.nc)?(\.v[24])?", stem):
        return access(words, operands)
    if kind not in TYPES or any("{" in operand for operand in operands):
        raise NotImplementedError

    target, sources = operands[0], [read(operand, kind) for operand in operands[1:]]
    if stem in EXPRESSIONS:
        return write(target, kind, EXPRESSIONS[stem].format(*sources))
    if words[0] == "setp" and len(words) == 3 and words[1] in COMPARISONS:
        return write(target, "pred", COMPARISONS[words[1]].format(*sources))
    if stem == "mul.wide":
        return write(target, f"{kind[0]}{2 * int(kind[1:])}", f"(__int128){sources[0]} * {sources[1]}")
    if re.fullmatch(r"cvt\.([us]\d+|rn\.f32)\.[us]\d+", opcode):
        return write(target, words[-2], sources[0])
    if re.fullmatch(r"cvt(\.rn)?\.f\d+\.f\d+", opcode):
        return write(target, words[-2], f"canonical(({TYPES[words[-2]]}){sources[0]})")
    raise NotImplementedError


def translate_line(text, line):
    if found := re.fullmatch(r"\.reg \.(\w+)\s+%(\w+)<(\d+)>;", text):
        kind = "pred" if found[1] == "pred" else f"b{found[1][1:]}"
        registers = ", ".join(f"{found[2]}{index} = poison" for index in range(int(found[3])))
        return f"{TYPES[kind]} {registers};"
    if found := re.fullmatch(r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\];", text):
        return f"const uint32_t {found[1]} = declare_shared({found[2]});"
    if text.endswith(":"):
        return f"{name(text)};"
    if not text or text.startswith(("//", ".pragma")):
        return ""
    found = re.fullmatch(r"(?:@(!?%p\d+)\s+)?([\w.]+)\s*(.*);", text)
    if not found:
        raise NotImplementedError
    operands = [operand.strip() for operand in re.findall(r"\s*\{[^}]*\}|[^,]+", found[3])]
    condition = f"if ({name(found[1])}) " if found[1] else ""
    return f"instructions++; {condition}{{ {statement(found[2], operands, line)} }}"


def main(path):
    ptx, kernels = Path(path).read_text(), []
    for entry in re.finditer(r"\.entry (\w+)\((.*?)\).*?^\{$(.*?)^\}$", ptx, re.DOTALL | re.MULTILINE):
        parameters = [f"{TYPES[kind]} {word}" for kind, word in re.findall(r"\.param \.(\w+) (\w+)", entry[2])]
        print(f"void kernel_{entry[1]}({', '.join(parameters)}) {{")
        for line, text in enumerate(entry[3].split("\n"), start=ptx.count("\n", 0, entry.start(3)) + 1):
            try:
                print(translate_line(text.strip(), line))
            except NotImplementedError:
                sys.exit(f"{path}:{line}: teach {Path(__file__).name} this line: {text.strip()}")
        print("}")
        kernels.append(f'{{"{entry[1]}", kernel_{entry[1]}}}')
    print(f"const std::map<std::string, Kernel> kernels = {{{', '.join(kernels)}}};")


if __name__ == "__main__":
    main(sys.argv[1])
