"""moekit.record_routing."""

import json
import os
import subprocess

import pytest
import torch

import moekit

transformers = pytest.importorskip("transformers")
SIZES = {"hidden": 32, "intermediate": 16, "experts": 8, "top-k": 2}


@pytest.fixture(params=["eager", "moekit"])
def model(request):
    config = transformers.MixtralConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=request.param).eval()


def test_records_the_routers_choices_for_bench_and_cost(model, tmp_path):
    text, mask = torch.randint(1, 50, (2, 9)), torch.ones(2, 9).long()
    mask[0, :4] = 0
    with moekit.record_routing(model, tmp_path / "trace.safetensors") as trace:
        logits = model(text, mask, output_router_logits=True).router_logits
    model(text)
    expected = torch.stack(logits).topk(2).indices[:, mask.flatten() != 0]
    assert torch.equal(trace.topk_indices, expected.int())
    assert trace.layers == [f"model.layers.{layer}.mlp.experts" for layer in range(3)]

    flags = [f"--{name}={value}" for name, value in SIZES.items()]
    flags += ["--routing", tmp_path / "trace.safetensors", "--layer", "2", "--tokens", "14", "--json"]
    command = os.path.join(os.environ["MOEKIT_PROGRAMS"], "moekit")
    (row,) = json.loads(subprocess.check_output([command, "cost", *flags]))["rows"]
    assert row["experts_touched"] == len(expected[2].unique())
    timed = subprocess.check_output([command, "bench", "layer", "--backend=cpu", "--budget=0.01", *flags])
    assert json.loads(timed)["layer"][0]["experts_touched"] == len(expected[2].unique())


def test_follows_generation_without_its_padding(model):
    text, mask = torch.randint(1, 50, (2, 5)), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    with moekit.record_routing(model) as trace:
        model.generate(text, attention_mask=mask, max_new_tokens=4, do_sample=False)
    assert trace.topk_indices.shape == (3, 8 + 2 * 3, 2)


def test_leaves_out_a_sequence_that_has_ended(model):
    text, options = torch.randint(1, 50, (2, 5)), {"max_new_tokens": 6, "do_sample": False}
    model.generation_config.eos_token_id = model.generate(text, **options)[0, 6].item()
    with moekit.record_routing(model) as trace:
        new = model.generate(text, **options)[:, 5:-1]
    before_the_end = ((new == model.generation_config.eos_token_id).cumsum(1) == 0).sum()
    assert trace.topk_indices.shape[1] == 10 + before_the_end < 10 + new.numel()


def test_sees_into_a_wrapper_and_a_compiled_model(model):
    text, mask = torch.randint(1, 50, (2, 5)), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    compiled = torch.compile(model, backend="eager")
    compiled(text, mask)
    with moekit.record_routing(torch.nn.ModuleList([compiled])) as trace:
        compiled(text, mask)
    assert trace.topk_indices.shape == (3, 8, 2)
    with pytest.raises(ValueError, match="the whole model"), moekit.record_routing(model.model.layers):
        pass


def test_records_a_moekit_layer():
    layer, mask = moekit.MoE(16, 8, 4), torch.tensor([1, 0, 1])
    with moekit.record_routing(layer) as trace:
        out = layer(torch.randn(3, 16), mask)
    assert torch.equal(trace.topk_indices[0], out.topk_indices[[0, 2]])


def test_says_what_it_cannot_record(tmp_path):
    for model, cause in [
        (torch.nn.Linear(2, 2), "Linear has no moekit.MoE"),
        (moekit.MoE(16, 8, 4, router="expert-choice"), "Expert Choice"),
        (moekit.MoE(16, 8, 4), "no token was recorded"),
    ]:
        with pytest.raises(ValueError, match=cause), moekit.record_routing(model, tmp_path / "trace"):
            pass
    assert list(tmp_path.iterdir()) == []
