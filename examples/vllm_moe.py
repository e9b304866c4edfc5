"""vLLM's own `fused_experts`, tuned and exported. It follows vLLM 0.36's source, and has never run: that needs a GPU.

cd examples
foretune tune --import vllm_moe --op vllm_moe --shape M=1..4096,K=4096,E=8,N=14336,top=2
foretune export --format vllm-moe --op vllm_moe --out moe-configs
"""

from triton_moe import SPACE, in_torch, make_inputs
from vllm.model_executor.layers.fused_moe import fused_experts, override_config

import foretune


@foretune.tunable(
    space=SPACE,
    key=["x[M, K]", "w2[E, K, N]", "chosen[M, top]"],
    probe=["M"],
    inputs=make_inputs,
    reference=in_torch,
    dtypes=["bfloat16"],
)
def vllm_moe(
    x,
    w1,
    w2,
    scores,
    chosen,
    *,
    BLOCK_SIZE_M=64,
    BLOCK_SIZE_N=64,
    BLOCK_SIZE_K=64,
    GROUP_SIZE_M=1,
    num_warps=4,
    num_stages=3,
):
    with override_config({name: value for name, value in locals().items() if name in SPACE}):
        return fused_experts(x, w1, w2, scores, chosen)
