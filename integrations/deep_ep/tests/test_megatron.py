"""Megatron-Core, unchanged: an MoE layer through this deep_ep, beside the same through its own all-to-all on gloo."""

import importlib.util

import pytest
import torch
import torch.distributed as dist
from gpunetio_core.tests.torch_backend.ranks import join, on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="pip install megatron-core==0.21.0"),
]


def make_layer(dispatcher):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
    from megatron.core.transformer.moe.moe_layer import MoELayer
    from megatron.core.transformer.spec_utils import get_submodules
    from megatron.core.transformer.transformer_config import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        hidden_size=1024,
        num_attention_heads=8,
        moe_ffn_hidden_size=256,
        num_moe_experts=16,
        moe_router_topk=4,
        moe_router_dtype="fp32",
        expert_model_parallel_size=dist.get_world_size(),
        moe_token_dispatcher_type=dispatcher,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    layer = MoELayer(config, get_submodules(get_gpt_layer_local_spec(num_experts=16).submodules.mlp)).cuda()
    layer.set_layer_number(1)
    return layer


@on_ranks(joins=False)
def test_outputs_and_gradients_match():
    from megatron.core import parallel_state
    from megatron.core.transformer.moe import fused_a2a

    join(120, backend="gloo")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
    theirs, ours = make_layer("alltoall"), make_layer("flex")
    ours.load_state_dict(theirs.state_dict())
    for tokens in (64, 300):
        torch.manual_seed(dist.get_rank() + tokens)
        x, target = torch.randn(2, tokens + 40 * dist.get_rank(), 1, 1024).bfloat16().cuda()
        results = []
        for layer in (theirs, ours):
            layer.zero_grad()
            given = x.clone().requires_grad_()
            out, _ = layer(given)
            out.backward(target)
            results.append({"out": out, "x": given.grad} | {name: one.grad for name, one in layer.named_parameters()})
        for name, expected in results[0].items():
            # Ours rounds each rank's sum to bfloat16 once more.
            error = (results[1][name] - expected).float().norm() / expected.float().norm()
            assert error < 2**-7, f"{name} is off by {error:.2g}"
    assert type(fused_a2a._buffer).__module__ == "deep_ep._buffer"
    fused_a2a._buffer.destroy()
