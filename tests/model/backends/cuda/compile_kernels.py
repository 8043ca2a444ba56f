"""Compile every variant of the Triton kernels for one GPU architecture, without a GPU.

This is a script because the test process sets TRITON_INTERPRET, under which `triton.jit` builds nothing that can be
compiled. It replaces the kernel launch, so the signatures and constants are those that the wrappers really pass.

    compile_kernels.py COMPUTE_CAPABILITY
"""

import itertools
import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from frcnn.model.backends.cuda import activation, nms

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_instead_of_launching(kernel, *arguments, grid, warmup, **options):
    """Replace `JITFunction.run`: compile `kernel` as Triton specializes it for `arguments`, and print a JSON line."""
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        is_specialized = not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (is_specialized and isinstance(value, int) and value == 1):
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
            continue
        signature[parameter.name] = mangle_type(value)
        if is_specialized and (torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0)):
            attributes[index,] = [["tt.divisibility", 16]]
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), TARGET, options)
    print(json.dumps({"kernel": kernel.__name__, "hash": compiled.hash, "cubin_size": len(compiled.asm["cubin"])}))


JITFunction.run = compile_instead_of_launching

nms.nms(torch.zeros(2, 100, 4), 0.7, 10)
dtypes = torch.float32, torch.bfloat16, torch.float16
for dtype, valid_sizes, use_max_pool in itertools.product(dtypes, [None, torch.ones(1, 2)], [False, True]):
    activation.run_epilogue(torch.zeros(1, 64, 4, 4, dtype=dtype), torch.zeros(64), valid_sizes, use_max_pool)
for channel_count in (1, 5):  # Triton specializes on 1, on multiples of 16, and on all other integers.
    activation.run_epilogue(torch.zeros(1, channel_count, 4, 4), torch.zeros(channel_count), None)
