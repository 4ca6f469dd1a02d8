"""check_isolation, against what transformers' families really do with packed batches."""

import re

import pytest
import torch
import transformers
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy

from lm_datamodule import QA, ConfigError, check_isolation
from tests.support import jsonl, module
from tests.training import on_ranks, trainer

FAMILIES = """
    apertus big_bird biogpt bloom cohere2 deepseek_v2 exaone4 falcon falcon_mamba flex_olmo gemma gemma2
    gemma3_text glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe jamba lfm2 llama llama4_text
    mamba minimax mistral mixtral mpt nemotron olmo2 olmoe openai-gpt opt phi phi3 qwen2 qwen3 qwen3_5_text qwen3_moe
    recurrent_gemma rwkv smollm3 stablelm starcoder2 xglm
"""
SIZES = {"vocab_size": 260, "num_hidden_layers": 2, "head_dim": 16, "rotary_dim": 8, "n_group": 1, "topk_group": 1}
SIZES |= dict.fromkeys(["hidden_size", "intermediate_size", "ffn_dim", "word_embed_proj_dim"], 32)
SIZES |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 2)
SIZES |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4) | {"moe_intermediate_size": 16}
SIZES |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)


def tiny(family):
    default = transformers.AutoConfig.for_model(family)
    settable = [key for key in SIZES if not isinstance(getattr(type(default), key, None), property)]
    config = transformers.AutoConfig.for_model(family, **{key: SIZES[key] for key in settable if hasattr(default, key)})
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def data(**options):
    path = jsonl("a.jsonl", ({"question": f"{i} + {i}?", "answer": f"It is {2 * i}."} for i in range(10, 40)))
    return module(
        QA(path, val_path=jsonl("b.jsonl", [{"question": "q", "answer": "a"}]), **options),
        seq_len=36,
        batch_format="hf",
    )


def isolates(model):
    """The truth, found another way: the second example of a real row must have no gradient from the first."""
    batch, embedded = next(iter(data(pack=True).train_dataloader())), []
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output))
    try:
        logits = model.eval()(**batch).logits
    except ValueError:  # a hybrid model that lacks its kernels says so itself
        return False
    first = int(batch["cu_seq_lens_q"][1])
    (gradient,) = torch.autograd.grad(logits[0, first:].square().sum(), embedded[0])
    assert gradient[0, first:].any()
    return not gradient[0, :first].any()


def is_accepted(model):
    try:
        check_isolation(model)
    except ConfigError as error:
        assert type(model).__name__ in str(error) and re.search("pack=False|is not causal", str(error))
        return False
    return True


@pytest.mark.parametrize("family", FAMILIES.split())
def test_the_check_agrees_with_the_truth_in_full_and_half_precision(family):
    model = tiny(family)
    truth = isolates(model)
    assert is_accepted(model) is is_accepted(model.bfloat16()) is truth
    assert truth is {"llama": True, "mixtral": True, "bloom": False, "mpt": False, "mamba": False}.get(family, truth)


def test_the_check_leaves_modes_gradients_and_the_random_state_alone():
    model = tiny("gpt2")
    model.transformer.h[0].eval()
    modes, state = [part.training for part in model.modules()], torch.get_rng_state()
    check_isolation(torch.compile(model, backend=lambda *_: pytest.fail("compiled")), batch_size=4)
    assert [part.training for part in model.modules()] == modes and torch.get_rng_state().equal(state)
    assert all(parameter.grad is None for parameter in model.parameters())


class Holder(LightningModule):
    def __init__(self, family):
        super().__init__()
        self.model, self.steps = tiny(family), 0

    def training_step(self, batch):
        self.steps += 1
        return self.model(**batch).loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("run", ["fit", "validate"])
def test_a_trainer_refuses_a_model_that_leaks_before_any_step(run):
    model = Holder("bloom")
    with pytest.raises(ConfigError, match="BloomForCausalLM lets the documents.*pack=False"):
        getattr(trainer(max_steps=1), run)(model, data(pack=True))
    assert model.steps == 0
    getattr(trainer(max_steps=1), run)(model, data(pack=False))
    assert model.steps


class Sharded(Holder):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (*self.model.base_model.modules(), self.model):
            if part is self.model or type(part).__name__.endswith(("Block", "DecoderLayer")):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


def _fit_sharded(made):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer(max_steps=2, limit_val_batches=0, strategy=strategy).fit(model := Sharded("llama"), made)
    with pytest.raises(ConfigError, match="MptForCausalLM lets"):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        trainer(max_steps=2, limit_val_batches=0, strategy=strategy).fit(Sharded("mpt"), made)
    return model.steps


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot shard a model on the CPU")
def test_a_sharded_model_is_checked_too():
    assert on_ranks(2, _fit_sharded, data(pack=True)) == [2, 2]
