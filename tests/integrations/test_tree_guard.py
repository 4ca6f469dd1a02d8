"""A model that would take trees for packed documents is stopped."""

import pytest
import transformers

from lm_datamodule import ConfigError, Pairs, TransformersTrainer, sdpa_mask, target_losses
from tests.integrations.test_isolation import Holder, tiny
from tests.integrations.test_models import holding
from tests.support import jsonl, module
from tests.training import trainer


def as_packed(model, batch, **more):
    return model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False, **more).logits.mean()


def masked(model, batch):
    return as_packed(model, batch, attention_mask=sdpa_mask(batch))


def steps(how, loss):
    path = jsonl("a.jsonl", [{"prompt": "prompt", "chosen": "a", "rejected": "b"}])
    data, model = module(Pairs(path, pack=True, share_prefixes=True), seq_len=16), tiny("llama")

    class Tuning(Holder):
        def training_step(self, batch):
            return loss(model, batch).sum()

    class Theirs(TransformersTrainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs).sum()

    if how == "transformers":
        arguments = transformers.TrainingArguments("out", max_steps=1, save_strategy="no", use_cpu=True)
        return Theirs(model=model, args=arguments, data=data).train().global_step
    (fitting := trainer(max_steps=1, limit_val_batches=0)).fit(holding(model, Tuning), data)
    assert not model.base_model._forward_pre_hooks
    return fitting.global_step


@pytest.mark.parametrize("how", ["lightning", "transformers"])
def test_trees_need_target_losses_or_a_mask(how):
    assert steps(how, target_losses) == steps(how, masked) == 1
    with pytest.raises(ConfigError, match="with no mask for them"):
        steps(how, as_packed)
