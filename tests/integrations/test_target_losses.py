"""target_losses, against each example run alone."""

import copy
import logging

import peft
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import cross_entropy

from lm_datamodule import QA, Chat, ConfigError, TransformersTrainer, flex_mask, sdpa_mask, target_losses
from lm_datamodule.integrations import head, runs
from tests.integrations.test_isolation import SIZES
from tests.integrations.test_models import adapted, not_causal
from tests.integrations.test_transformers import SGD, trainer_of, weights
from tests.rows.test_trees import SYSTEM_FIRST, turns
from tests.support import jsonl, module
from tests.training import on_ranks

WINDOW = {"sliding_window": 21}  # longer than anything in the probe
MIXED = {"layer_types": ["sliding_attention", "full_attention"]} | WINDOW
FAST = {
    "llama": {"num_key_value_heads": 1},
    "qwen3": {},
    "qwen3_moe": {},
    "smollm3": {},
    "olmo2": {},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "mistral": WINDOW,
    "mixtral": WINDOW,
    "phimoe": WINDOW,  # it tells only its mask of the window
    "gemma3_text": MIXED | {"final_logit_softcapping": 0.5},
    "cohere2": MIXED,
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.7},
}
OWN_ATTENTION = {
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5},
    "gpt_oss": MIXED,
    "llama4_text": {"intermediate_size_mlp": 32},
}
NOT_PACKED = {
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bloom": {},
    "deepseek_v4": {"q_lora_rank": 8},
    "roberta": {"is_decoder": True},  # it keeps documents apart, and would give them other positions
    "mamba": {},
}


def tiny(family, **options):
    default = transformers.AutoConfig.for_model(family)
    sizes = {key: size for key, size in SIZES.items() if not isinstance(getattr(type(default), key, None), property)}
    sizes = {key: size for key, size in sizes.items() if hasattr(default, key)} | {"initializer_range": 0.2}
    options = (FAST | OWN_ATTENTION | NOT_PACKED).get(family, {}) | options
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | options)
    ).eval()


def trees(*rows, seed=0):
    """A batch from each row's runs, as (first depth, length). A third of the positions have no target."""
    depths = [[depth + step for depth, length in row for step in range(length)] for row in rows]
    width = max(map(len, depths)) + 3
    is_padding = torch.tensor([[at >= len(row) for at in range(width)] for row in depths])
    depths = [row + [0] * (width - len(row)) for row in depths]
    ends = [[next((q for q in range(k + 1, width) if row[q] <= row[k]), width) for k in range(width)] for row in depths]
    ids, targets, lots = torch.randint(1, 259, (3, len(rows), width), generator=torch.Generator().manual_seed(seed))
    return {
        "input_ids": ids,
        "targets": targets.masked_fill(is_padding | (lots % 3 == 0), -100),
        "padding_mask": is_padding,
        "position_ids": torch.tensor(depths),
        "attention_ends": torch.tensor(ends),
    }


def forest(seed=0):
    return trees([(0, 30), (25, 6), (27, 2), (1, 4), (0, 5), (4, 1)], [(0, 26), (0, 3)], seed=seed)


def packed():
    batch = trees([(0, 30), (0, 7)], [(0, 3), (0, 26)])
    return {key: value for key, value in batch.items() if key != "attention_ends"}


def padded():
    return {key: value for key, value in trees([(0, 30)], [(0, 7)]).items() if key in ("input_ids", "targets")}


def alone(model, batch):
    """Each path from a root to a leaf is an example."""
    targets = batch.get("targets", batch.get("shift_labels"))
    losses = torch.zeros(targets.shape, device=targets.device)
    for row, ids in enumerate(batch["input_ids"]):
        depths, path = batch["position_ids"][row].tolist() if "position_ids" in batch else range(len(ids)), []
        for at, depth in enumerate(depths):
            path = [*path[:depth], at]
            if (at + 1 == len(ids) or depths[at + 1] <= depth) and (targets[row, path] >= 0).any():
                inputs = {"input_ids": ids[None, path], "attention_mask": torch.ones_like(ids[None, path])}
                logits = model(**inputs, use_cache=False).logits[0, -len(path) :]
                losses[row, path] = cross_entropy(logits.float(), targets[row, path], reduction="none")
    return losses


def with_gradient(function, model, batch):
    """Each target has a weight of its own, as under DPO."""
    model.zero_grad()
    losses = function(model, batch)
    (losses * torch.linspace(-1, 2, losses.shape[1], device=losses.device)).sum().backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    gradients = [found.full_tensor() if hasattr(found, "full_tensor") else found for found in gradients]
    return losses.detach(), torch.cat([found.flatten() for found in gradients if found.any()])


def assert_close(found, expected, within=2e-5):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape and (one - other).abs().max() <= within * other.abs().max()


def assert_as_alone(model, batch):
    assert_close(with_gradient(target_losses, model, batch), with_gradient(alone, model, batch))


@pytest.mark.parametrize("family", FAST)
def test_a_fast_family_has_the_losses_and_gradients_of_its_examples_alone(family, caplog):
    model = tiny(family)
    for batch in (forest(), packed(), padded()):
        assert_as_alone(model, batch)
    assert "own attention" not in caplog.text
    assert_close([target_losses(tiny(family).bfloat16(), forest())], [alone(model, forest())], within=0.2)


@pytest.mark.parametrize("family", OWN_ATTENTION | NOT_PACKED)
def test_any_other_family_is_right_on_its_own_attention_or_is_refused(family, caplog):
    model = tiny(family)
    with caplog.at_level(logging.WARNING, "lm_datamodule"):
        assert_as_alone(model, padded())
        if family in NOT_PACKED:
            with pytest.raises(ConfigError, match="pack=False"):
                target_losses(model, packed())
        else:
            assert_as_alone(model, packed())
    assert caplog.text.count("keeps its own attention") == 1
    for refused in (model, tiny(family).bfloat16()):
        with pytest.raises(ConfigError, match=f'{type(model).__name__} cannot take the trees.*history="kept"'):
            target_losses(refused, forest())


def test_rows_so_wide_that_a_model_counts_places_in_them_are_refused():
    with pytest.raises(ConfigError, match="a packed row of 40 other positions"):
        target_losses(tiny("llama4_text", floor_scale=32), packed())


def answers(batch_format="dict", pack=True):
    path = jsonl("a.jsonl", ({"question": f"{i}?", "answer": "Yes" * (1 + i % 4)} for i in range(12)))
    return module(
        QA(path, val_path=jsonl("b.jsonl", [{"question": "q", "answer": "a"}]), pack=pack),
        seq_len=36,
        batch_size=2,
        batch_format=batch_format,
    )


@pytest.mark.parametrize("batch_format", ["dict", "hf"])
@pytest.mark.parametrize("pack", [False, True])
def test_it_takes_the_batches_of_a_loader(batch_format, pack):
    batch = next(iter(answers(batch_format, pack).train_dataloader()))
    for family in ("llama", "gemma2"):
        assert_as_alone(tiny(family), batch)


def test_a_model_whose_last_layers_share_keys_is_fast_too():
    sizes = {"vocab_size": 260, "vocab_size_per_layer_input": 260, "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 16}
    config = transformers.Gemma4TextConfig(**sizes | WINDOW, layer_types=2 * MIXED["layer_types"])
    torch.manual_seed(0)
    assert_as_alone(transformers.Gemma4ForCausalLM(config), forest())


def test_only_what_a_target_sees_is_run_and_only_targets_get_logits():
    model, batch, sizes = tiny("llama"), trees([(0, 9), (4, 3), (2, 2)], [(0, 5)]), []
    batch["targets"][:] = -100
    batch["targets"][0, [3, 6, 10]] = 7
    target_losses(model, batch)
    for part in (model.model.norm, model.lm_head):
        part.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].shape[:2]))
    assert target_losses(model, batch).nonzero().tolist() == [[0, 3], [0, 6], [0, 10]]
    assert sizes == [(1, 7 + 2), (1, 3)]


def test_filler_has_no_loss_and_gives_every_weight_a_gradient_of_zero():
    model, batch = tiny("llama"), forest()
    batch["targets"][:] = -100
    (losses := target_losses(model, batch)).sum().backward()
    assert not losses.any() and not any(weight.grad.any() for weight in model.parameters())


def test_tiles_and_many_branches_give_the_same_and_keep_less_for_the_backward_pass(monkeypatch):
    for owner, name, value in [
        (head, "_TILE_LOGITS", 260 * 9),
        (head, "_FLOAT_LOGITS", 999),
        (runs, "_MASKED_QUERIES", 7),
    ]:
        monkeypatch.setattr(owner, name, value)
    model, batch, kept = tiny("gemma3_text"), trees([(0, 50)] + [(48, 2)] * 12), []
    assert_as_alone(model, batch)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.shape), lambda _: None):
        target_losses(model, batch)
    assert len([shape for shape in kept if shape[1:] == (260,) and shape[0] <= 9]) == 2 * 2  # with the cap's
    assert not any(shape[:3] == (1, 2, 50) for shape in kept)
    model.gradient_checkpointing_enable()
    assert_as_alone(model.train(), batch)


def test_a_head_that_is_followed_by_something_unknown_is_left_to_the_model():
    class Sharper(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            outputs = super().forward(**inputs)
            outputs.logits = outputs.logits * 1.1
            return outputs

    with pytest.warns(UserWarning, match="Sharper's own loss is not only the cross-entropy"):
        assert_as_alone(Sharper(tiny("llama").config), forest())


def test_a_hybrid_that_does_not_say_so_is_found_out():
    model = tiny("llama")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + 1e-3 * hidden.cumsum(1))
    with pytest.raises(ConfigError, match="see each other outside of attention"):
        target_losses(model, forest())
    model = tiny("llama")
    model.model.register_forward_pre_hook(lambda _, __, given: ((), given | {"position_ids": None}), with_kwargs=True)
    with pytest.raises(ConfigError, match="does not read position_ids"):
        target_losses(model, forest())


def lora(family="mistral"):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "lm_head"], init_lora_weights=False
    )
    return peft.get_peft_model(tiny(family), config)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [lora, lambda: tiny("mistral", attn_implementation="eager")])
def test_lora_and_gradient_checkpointing(make, reentrant):
    model = make()
    expected = with_gradient(alone, model, forest())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    assert_close(with_gradient(target_losses, model.train(), forest()), expected)
    assert_close(with_gradient(alone, model, forest()), expected)


@pytest.mark.parametrize("adapter", ["prompt", "prefix"])
def test_an_adapter_with_tokens_of_its_own_takes_only_padded_rows(adapter):
    assert_as_alone(model := adapted(adapter), padded())
    for batch, advice in [(packed(), "pack=False"), (forest(), 'history="kept"')]:
        with pytest.raises(ConfigError, match=advice):
            target_losses(model, batch)


def test_the_model_generates_saves_and_copies_as_before():
    model, prompts = tiny("llama"), {"input_ids": torch.tensor([[0, 0, 5], [6, 7, 8]])}
    prompts |= {"attention_mask": prompts["input_ids"].sign(), "max_new_tokens": 6}
    before, config, state = model.generate(**prompts), dict(vars(model.config)), torch.get_rng_state()
    target_losses(model, forest()).sum().backward()
    assert vars(model.config) == config and torch.get_rng_state().equal(state)
    assert model.generate(**prompts).equal(before)
    assert_as_alone(copy.deepcopy(model), forest())


def test_the_first_call_under_autocast_has_all_its_gradients():
    model = tiny("llama")
    with torch.autocast("cpu", torch.bfloat16):
        losses = target_losses(model, forest())
    losses.sum().backward()
    assert losses.dtype == torch.float32 and all(weight.grad.any() for weight in model.parameters())


def _on_a_rank():
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    for make, batches in [
        (lora, [forest(1), packed()]),
        (lambda: tiny("gpt2"), [forest(), forest(2)]),
        (lambda: tiny("bloom"), [padded()] * 2),
    ]:
        each = [with_gradient(alone, make(), batch) for batch in batches]
        expected = (each[rank][0], (each[0][1] + each[1][1]) / 2)
        assert_close(
            with_gradient(target_losses, torch.nn.parallel.DistributedDataParallel(make()), batches[rank]), expected
        )
        (model := make()).gradient_checkpointing_enable({"use_reentrant": False})
        blocks = [part for part in model.modules() if type(part).__name__.endswith(("Block", "DecoderLayer"))]
        for part in (*blocks, *[model.get_output_embeddings()] * (make is lora), model):
            fully_shard(part)
        assert_close(with_gradient(target_losses, model.train(make is lora), batches[rank]), expected)
    return rank


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot shard a model on the CPU")
def test_ddp_and_fsdp2_give_the_mean_gradient_of_the_ranks():
    assert on_ranks(2, _on_a_rank) == [0, 1]


def test_an_auxiliary_loss_is_returned_or_warned_of():
    model, batch = tiny("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5), trees([(0, 20)])
    batch["targets"][0, 19] = 5
    with pytest.warns(UserWarning, match="auxiliary=True"):
        target_losses(model, batch)
    _, auxiliary = target_losses(model, batch, auxiliary=True)
    assert auxiliary.requires_grad and auxiliary.item() == pytest.approx(
        0.5 * model(batch["input_ids"][:, :20]).aux_loss.item()
    )


def test_the_trainer_adds_the_auxiliary_loss_and_leaves_another_loss_to_the_model():
    class Doubled(transformers.LlamaForCausalLM):
        def forward(self, labels=None, **inputs):
            outputs = super().forward(labels=labels, **inputs)
            outputs["loss"] = None if labels is None else 2 * outputs.loss
            return outputs

    def loss(model, batch_format):
        return trainer_of(answers(batch_format), model).evaluate()["eval_loss"]

    with_it, without = (tiny("qwen3_moe", output_router_logits=on, router_aux_loss_coef=0.5) for on in (True, False))
    assert loss(with_it, "dict") == loss(with_it, "hf") > loss(without, "hf") + 0.4
    (doubled := Doubled(tiny("llama").config)).load_state_dict(tiny("llama").state_dict())
    assert loss(doubled, "hf") == pytest.approx(2 * loss(tiny("llama"), "hf"))


def test_the_trainer_computes_all_logits_only_where_they_are_asked_for():
    model, widths = tiny("llama"), []
    args = trainer_of(answers("hf"), model, max_steps=1).args
    metrics = TransformersTrainer(
        model, args, data=answers("hf"), compute_metrics=lambda found: {"width": found.predictions.shape[1]}
    )
    assert metrics.evaluate()["eval_width"] == 36
    model.lm_head.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
    metrics.train()
    assert widths == [int((next(iter(answers().train_dataloader()))["targets"] >= 0).sum())]


def test_what_is_no_causal_model_or_no_batch_is_refused():
    for model, batch, reason in [
        (not_causal("RobertaForMaskedLM"), padded(), "is not causal"),
        (tiny("llama").model, padded(), "has no head"),
        (torch.nn.Linear(1, 1), padded(), "Linear holds 0"),
        (tiny("llama"), tuple(padded().values()), 'a whole "dict" or "hf" batch'),
    ]:
        with pytest.raises(ConfigError, match=reason):
            target_losses(model, batch)


def test_the_masks_take_a_whole_batch_of_any_kind():
    tree = {key: value[:, :5] for key, value in trees([(0, 3), (1, 1)]).items()}
    expected = [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 0, 0, 1, 0], [0, 0, 0, 0, 1]]
    assert sdpa_mask(tree)[0, 0].int().tolist() == expected
    assert flex_mask(tree).mask_mod(0, 0, torch.arange(5)[:, None], torch.arange(5)).int().tolist() == expected
    ours, theirs = (next(iter(answers(batch_format).train_dataloader())) for batch_format in ("dict", "hf"))
    same_document = ours["document_ids"][:, :, None] == ours["document_ids"][:, None]
    assert sdpa_mask(ours).equal(same_document.tril()[:, None]) and sdpa_mask(theirs).equal(sdpa_mask(ours))
    assert sdpa_mask(padded()).equal(torch.ones(2, 1, 33, 33, dtype=torch.bool).tril())


@pytest.mark.parametrize("how", ["target_losses", "the model's own loss"])
def test_a_model_compiles_twice_on_packed_batches(how):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager" if how == "target_losses" else "eager")
    compiled = torch.compile(model := tiny("mistral", num_hidden_layers=1), backend=counter)
    if how == "target_losses":
        for batch in (forest(), packed(), padded(), trees([(0, 50)] + [(48, 2)] * 12)):
            assert_close(with_gradient(target_losses, compiled, batch), with_gradient(alone, model, batch))
    else:
        for batch in answers("hf").train_dataloader():
            compiled(**batch)
    assert counter.frame_count == 2


def test_code_that_reads_every_key_that_varies_compiles_once_if_it_is_dynamic():
    def read(batch):
        return batch["cu_seq_lens_q"].diff() * batch["max_length_q"] / batch["num_items_in_batch"]

    compiled = torch.compile(read, backend=(counter := CompileCounterWithBackend("eager")), dynamic=True)
    assert len({tuple(compiled(batch).tolist()) for batch in answers("hf").train_dataloader()}) > 1
    assert counter.frame_count == 1


def test_the_trainer_makes_the_same_step_on_trees_as_on_separate_examples():
    path = jsonl(
        "c.jsonl", ({"messages": turns("a", "b", f"c{i}", "d", system="Be brief, and kind.")} for i in range(6))
    )

    def trained(**options):
        made = module(Chat(path, chat_template=SYSTEM_FIRST, pack=True, **options), seq_len=512)
        (trainer := trainer_of(made, tiny("mistral"), max_steps=1, **SGD)).train()
        return torch.tensor(weights(trainer)), int(torch.tensor(trainer.seen[0][1]).eq(ord("B")).sum())

    (shared, few), (separate, many) = trained(share_prefixes=True), trained()
    assert few < many == 12
    assert_close([shared], [separate])
