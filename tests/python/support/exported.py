"""Run as a program with export's arguments, it has the library run that product on made-up addresses, with gaps
between rows, and then runs the same call of the exported entry. Its driver and runtime are those of launch_log.hpp."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from gemmsmith import _native
from gemmsmith._cli import described, export

parser = argparse.ArgumentParser()
export.add_arguments(parser)
args = parser.parse_args()
call = described.call_of(args, None)
exported = _native.export_source(call.work(), args.arch, args.sms, args.name, False)
assert not re.search(r"with a stride of \d+$", exported.source, re.MULTILINE), "every stride may grow"
os.environ["TENSOR_COUNTS"] = "".join(
    chr(ord("0") + int(x)) for x in re.findall(r"Array<Strided, (\d+)>", exported.source)
)

for_library, for_entry = [], [args.m, args.n, args.k]
for place, each in enumerate((call.a, call.b, *call.inputs, *call.out), start=1):
    if not isinstance(each, _native.Buffer):
        for_library.append(each)
        for_entry.append(each)
        continue
    has_stride = len(each.shape) == 2 and min(each.shape) > 1
    strides = [stride + 40 if stride > 1 and has_stride else stride for stride in each.strides]
    for_library.append(_native.Buffer.borrow(None, place << 32, each.dtype, each.shape, strides, 0))
    for_entry += [f"(void*){place << 32}", *([max(strides)] if has_stride else [])]

a, b, *inputs = for_library[: -len(call.out)]
args.config = next(name for name in exported.configs if not name.startswith("map"))
call._replace(a=a, b=b, inputs=tuple(inputs), out=tuple(for_library[-len(call.out) :])).run()
print("log: exported", flush=True)

arguments = ", ".join(map(str, for_entry))
main = f"int main() {{ return {args.name}({arguments}, (void*)workspace_address, 1UL << 31, nullptr); }}"
log = Path(__file__).parents[1] / "launch_log.hpp"
Path("host.cpp").write_text(f'#include "{log}"\n{exported.source}{main}\n')
subprocess.run(["g++", "-w", "-std=c++20", "host.cpp", "-o", "host"], check=True)
sys.exit(subprocess.run(["./host"], check=False).returncode)
