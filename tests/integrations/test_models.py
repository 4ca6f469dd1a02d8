"""Models under PEFT and FSDP, and models that are not causal."""

import peft
import pytest
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.nn.functional import cross_entropy

from lm_datamodule import ConfigError, Pairs, check_isolation
from tests.integrations.test_isolation import Holder, data, tiny
from tests.integrations.test_transformers import trainer_of
from tests.support import jsonl, module
from tests.training import on_ranks, trainer

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def holding(model, kind=Holder):
    holder = kind("llama")
    holder.model = model
    return holder


def adapted(adapter, family="llama"):
    return peft.get_peft_model(tiny(family), ADAPTERS[adapter]())


def fitted(how, model, made):
    if how == "transformers":
        return trainer_of(made, model, max_steps=1).train().global_step
    trainer(max_steps=1, limit_val_batches=0).fit(holder := holding(model), made)
    return holder.steps


@pytest.mark.parametrize("how", ["lightning", "transformers"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_trains_on_padded_rows_and_on_packed_ones_only_if_it_keeps_documents_apart(adapter, how):
    assert fitted(how, adapted(adapter), data()) == 1
    if adapter == "lora":
        assert fitted(how, adapted(adapter), data(pack=True)) == 1
    else:
        with pytest.raises(ConfigError, match="LlamaForCausalLM with its PEFT adapter .*pack=False"):
            fitted(how, adapted(adapter), data(pack=True))


def test_prompt_tuning_has_the_loss_of_its_targets():
    model, made = adapted("prompt"), data()
    (batch,) = made.val_dataloader()
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[0, 3:]
    expected = cross_entropy(logits, batch["shift_labels"][0]).item()
    assert trainer_of(made, model).evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


class Shell(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inside = model

    def forward(self, **batch):
        return self.inside(**batch)


class Sharded(Holder):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        blocks = [part for part in self.model.modules() if type(part).__name__.endswith(("Block", "DecoderLayer"))]
        for part in (*blocks, self.model):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Wrapped(Holder):
    def configure_model(self):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        policy = ModuleWrapPolicy({type(part) for part in self.modules() if "DecoderLayer" in type(part).__name__})
        options = {"use_orig_params": True, "device_id": torch.device("cpu")}
        self.model = FullyShardedDataParallel(self.model, auto_wrap_policy=policy, **options)


def _fit_sharded(made):
    def steps(model, kind=Sharded):
        placed = {"strategy": ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)}
        if kind is Wrapped:  # Lightning's own strategy for FSDP 1 needs a GPU. The process group is there already
            placed = {"strategy": "auto", "devices": 1}
        trainer(max_steps=2, limit_val_batches=0, **placed).fit(holder := holding(model, kind), made)
        return holder.steps

    found = [steps(adapted("lora")), steps(Shell(tiny("llama"))), steps(adapted("lora"), Wrapped)]
    for leaking in (adapted("lora", "mpt"), Shell(tiny("mpt"))):
        with pytest.raises(ConfigError, match="MptForCausalLM .*lets the documents"):
            steps(leaking)
    return found


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot shard a model on the CPU")
def test_the_check_calls_what_fsdp_has_made_the_root():
    assert on_ranks(2, _fit_sharded, data(pack=True)) == [[2, 2, 2]] * 2


def not_causal(name):
    if name == "T5":
        sizes = {"vocab_size": 260, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    return getattr(transformers, name)(transformers.RobertaConfig(**SIZES))


@pytest.mark.parametrize("how", ["lightning", "transformers"])
@pytest.mark.parametrize("name", ["T5", "RobertaForMaskedLM", "RobertaForCausalLM"])
def test_a_model_that_is_not_causal_is_refused_whether_or_not_rows_are_packed(name, how):
    for pack in (False, True):
        with pytest.raises(ConfigError, match=f"{name}.* is not causal"):
            fitted(how, not_causal(name), data(pack=pack))


def test_an_encoder_may_be_a_decoder_a_helper_or_a_classifier_of_pairs():
    assert fitted(
        "lightning", transformers.RobertaForCausalLM(transformers.RobertaConfig(**SIZES, is_decoder=True)), data()
    )
    with pytest.raises(ConfigError, match="other positions than they have alone"):
        check_isolation(transformers.RobertaForCausalLM(transformers.RobertaConfig(**SIZES, is_decoder=True)))
    check_isolation(torch.nn.ModuleList([not_causal("T5"), tiny("llama"), not_causal("RobertaForMaskedLM")]))

    class Scores(Holder):
        def training_step(self, batch):
            self.steps += 1
            return self.model(batch["input_ids"], attention_mask=batch["attention_mask"])[0].sum()

    path = jsonl("p.jsonl", [{"prompt": "p", "chosen": "a", "rejected": "b"}])
    with pytest.raises(ConfigError, match="Set keep_end=True"):
        model = holding(not_causal("RobertaForSequenceClassification"), Scores)
        trainer(max_steps=1).fit(model, module(Pairs(path), batch_format="hf"))
    pairs = module(Pairs(path, keep_end=True), batch_format="hf")
    for name in ("RobertaForSequenceClassification", "RobertaModel"):
        trainer(max_steps=1).fit(holder := holding(not_causal(name), Scores), pairs)
        assert holder.steps == 1
