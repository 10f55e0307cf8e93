"""Compile what real layers would launch. A program of its own, since an interpreting Triton cannot."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from local_backend.kernels.cuda import paged_attention, triton_kernels
from local_backend.runners.batch import AttentionConfig, LayerCache

TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int64: "*i64"}
TYPES |= {int: "i32", float: "fp32"}


def build(name, grid, **arguments):
    kernel = getattr(triton_kernels, name)
    fixed = {key: value for key, value in arguments.items() if key.isupper()}
    signature = {
        key: "constexpr" if key in fixed else TYPES[getattr(arguments[key], "dtype", type(arguments[key]))]
        for key in kernel.arg_names
    }
    # As at run time, where aligned pointers let loads be staged in shared memory.
    aligned = [at for at, key in enumerate(signature) if key in ("query", "kv", "output", "query_stride")]
    source = triton.compiler.ASTSource(
        kernel, signature, fixed, {(at,): [["tt.divisibility", 16]] for at in aligned}
    )
    for capability in (80, 90):
        built = triton.compile(
            source, GPUTarget("cuda", capability, 32), {"num_stages": paged_attention.STAGES}
        )
        assert built.asm["cubin"]
        print(name, f"sm_{capability}", built.metadata.shared)


if __name__ == "__main__":
    paged_attention.launch = build
    attention = paged_attention.PagedAttention(
        torch.zeros(4, dtype=torch.long), torch.zeros(4, dtype=torch.long)
    )
    for tokens, dtype, more in (
        (1, torch.bfloat16, {}),
        (1000, torch.float16, {"softcap": 50.0, "sinks": torch.zeros(32, dtype=torch.float16)}),
    ):
        cache = LayerCache(torch.zeros(16, 2 * 8 * 128, dtype=dtype), 8, 128, 128)
        attention(torch.zeros(tokens, 32, 128, dtype=dtype), cache, AttentionConfig(0.1, **more))
