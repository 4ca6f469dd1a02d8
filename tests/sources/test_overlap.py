"""No document that is evaluated trains, in any source."""

import gzip
import itertools
import json
import pickle
import random
import re
import warnings
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest

from lm_datamodule import QA, Chat, ConfigError, LMDataModule, Mix, Pairs, Text, Tokenized
from tests.sources.test_pairs import sides
from tests.support import PLAIN_CHAT, byte_tokenizer, counting, jsonl, module, plain, rows, spelt, text_of, write

pytestmark = pytest.mark.filterwarnings("ignore:Some training documents are also evaluated")


def record(n):
    """Each text has its number twice, so that the edge of a row cannot hide it."""
    question, answer = f"<{n}> is the number of this question, which is long: <{n}>", f"<{n}> it is, <{n}>"
    asked = [{"role": "system", "content": f"Rule {n % 3}"}, {"role": "user", "content": question}]
    return {
        "n": n,
        "text": f"<{n}> is the number of this document, which has enough text: <{n}>",
        "question": question,
        "answer": answer,
        "messages": [*asked, {"role": "assistant", "content": answer}],
    }


def records(name, *span):
    return jsonl(name, map(record, range(*span)))


def with_loss(batches):
    return {int(number) for row in rows(batches, "targets") for number in re.findall(r"<(\d+)>", spelt(row))}


def made(sources, **options):
    usual = {"seq_len": 128, "batch_size": 16, "val_fraction": 0.02, "tokenizer": byte_tokenizer()}
    is_mix = isinstance(sources, dict)
    return LMDataModule(Mix(sources, weights=dict.fromkeys(sources, 1)) if is_mix else sources, **usual | options)


def trained(data, batches=120):
    """Over a pass of each source, for the sizes that these tests have."""
    loader = data.train_dataloader()
    return with_loss(itertools.islice((batch for _ in itertools.count() for batch in loader), batches))


def evaluated(data):
    loaders = data.val_dataloader()
    loaders = list(loaders) if isinstance(loaders, list) else [loaders]
    return with_loss(itertools.chain(*loaders, data.test_dataloader() if data.feed.data.has("test") else ()))


def assert_kept_apart(data, count):
    """Each of so many documents is evaluated or trains, and none does both."""
    held, seen = evaluated(data), trained(data)
    assert held and not held & seen and len(held | seen) >= count - 3  # windows leave the end of a split or group over


def parts(count=20, each=20):
    for number in range(count):
        records(f"parts/{number}.jsonl", each * number, each * (number + 1))
    return "parts"


@pytest.mark.filterwarnings("error")
def test_the_same_files_twice_have_one_split_and_need_no_mask():
    assert_kept_apart(made({"a": Text(parts()), "b": Text("parts", template="{n}. {text}")}), 400)


@pytest.mark.parametrize("least", [200, 350])  # fewer than 100 documents are split by their tail
def test_a_stream_and_its_best_part_encoded_whole(least):
    assert_kept_apart(
        made({"web": Text(parts(), stream=True), "best": Text("parts", filters=[["n", ">=", least]])}), 400
    )


def test_a_stream_and_a_stream_of_some_of_its_files():
    assert_kept_apart(made({"all": Text(parts(), stream=True), "some": Text("parts/1*", stream=True)}), 400)


def test_a_stream_with_a_copy_of_the_val_path_of_another_source():
    other = Text(records("other.jsonl", 400, 500), val_path=write("held.jsonl", Path(parts(), "3.jsonl").read_bytes()))
    with pytest.warns(UserWarning, match='in source "web", so far .* documents .*parts/3.jsonl'):
        assert_kept_apart(data := made({"web": Text("parts", stream=True), "other": other}), 500)
    assert re.search(r"web: (19|20) documents masked in training", str(data.summary()))
    with pytest.raises(
        ConfigError, match='held.jsonl is val data, but in source "web", the same .* as .*parts/3.jsonl'
    ):
        made({"web": Text("parts/?.jsonl", stream=True, exclude="0*"), "other": other}).prepare_data()


def test_a_stream_stops_once_over_a_tenth_of_it_has_been_masked():
    data = made(Text(parts(), stream=True, val_path=records("held.jsonl", 0, 400, 5)))
    with pytest.raises(ConfigError, match="held.jsonl is val data.*Over a tenth"):
        trained(data)


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"stream": True}])
def test_a_val_path_whose_documents_are_also_in_the_training_files(options):
    source = Text(parts(), val_path=records("held.jsonl", 0, 400, 16), **options)
    assert_kept_apart(made(source), 400)
    masked, whole = (list(made(source, allow_overlap=allow).train_dataloader()) for allow in (False, True))
    assert rows(masked) == rows(whole) and len(with_loss(whole) & evaluated(made(source))) >= 24


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "jsonl.gz", "dataset"])
@pytest.mark.parametrize("stream", [False, True])
def test_one_file_as_qa_and_as_text(kind, stream):
    listed = [{key: record(n)[key] for key in ("text", "question", "answer")} for n in range(300)]
    write("a.jsonl.gz", gzip.compress(Path(jsonl("a.jsonl", listed)).read_bytes()))
    write("a.json", json.dumps(listed))
    write("a.csv", "text|question|answer\n" + "".join("|".join(row.values()) + "\n" for row in listed))
    pyarrow.parquet.write_table(pa.Table.from_pylist(listed), "a.parquet", 50)
    if kind == "dataset":
        dataset = datasets.Dataset.from_list(listed)
        sources = {"qa": QA(dataset=dataset, pack=stream), "text": Text(dataset=dataset)}
    else:
        copy = write(f"copy.{kind}", Path(f"a.{kind}").read_bytes())
        sources = {"qa": QA(f"a.{kind}"), "text": Text(copy, stream=stream)}
    assert_kept_apart(made(sources), 300)


def test_one_warning_counts_the_masked_documents_and_the_summary_has_them():
    data = made({"qa": QA(records("a.jsonl", 300)), "text": Text("a.jsonl")})
    with pytest.warns(UserWarning) as caught:
        held = {name: member.splits["val"] for name, member in data.feed.data.members.items()}
    (warning,) = (str(warning.message) for warning in caught)
    count = held["qa"].rows.count
    assert re.search(f'"qa", . documents .*a.jsonl, line .*"text", {count} documents', warning)
    assert f"text: {count} documents masked in training" in str(data.summary())
    usage = made(data.source, allow_overlap=True).summary().splits[0].loss_share
    assert 0.9 * usage < data.summary().splits[0].loss_share < usage


def test_over_a_tenth_is_refused_and_allow_overlap_turns_all_of_it_off():
    source = Text(records("a.jsonl", 200), test_path=records("b.jsonl", 150, 250))
    with pytest.raises(
        ConfigError, match="b.jsonl is test data, but the same .* as .*a.jsonl, line 151.*allow_overlap"
    ):
        made(source).prepare_data()
    assert trained(made(source, allow_overlap=True, val_fraction=0)) >= set(range(199))
    copied = counting(99, val_path=counting(99, name="copy.bin").path)
    with pytest.raises(ConfigError, match="copy.bin is val data, but the same content trains"):
        module(copied)
    assert module(copied, allow_overlap=True).val_names == ["val"]


def test_a_short_key_counts_only_in_an_identical_record_and_for_text_not_at_all():
    train = [{"question": f"Q{n}", "answer": f"<{n}> <{n}>"} for n in range(50)]
    path, held = jsonl("a.jsonl", train), jsonl("b.jsonl", [train[3], train[4] | {"answer": "Another"}])
    assert trained(made(QA(path, val_path=held))) == set(range(50)) - {3}
    chats = Chat(path, prompt="question", completion="answer", chat_template=PLAIN_CHAT)
    assert trained(made(chats, eval_sets={"qa": QA(held)}, val_fraction=0)) == set(range(50)) - {3}
    assert trained(made(Text(path, column="answer", val_path=held, pack=True), batch_size=1)) >= {3, 4}


def test_a_key_that_says_nothing_masks_nothing():
    def greeted(n):
        opening = [{"role": "user", "content": "Good day to you! " * 4}, {"role": "assistant", "content": "Hi"}]
        return {"messages": opening + record(n)["messages"][1:]}

    source = Chat(jsonl("a.jsonl", map(greeted, range(50))), val_path=jsonl("b.jsonl", map(greeted, [7, 77])))
    assert trained(made(Chat(**source.as_mapping() | {"chat_template": PLAIN_CHAT}), seq_len=256)) == set(range(50)) - {
        7
    }


def test_split_by_keeps_out_what_is_identical_and_no_more():
    listed = [record(n) | {"repo": n // 4} for n in range(400)]
    held = evaluated(made(QA(jsonl("a.jsonl", listed), split_by="repo")))
    kept = next(row["repo"] for row in listed if row["n"] not in held)
    copy, other_answer = listed[min(held)] | {"repo": kept}, listed[max(held)] | {"repo": kept, "answer": "<999>"}
    data = made(QA(jsonl("b.jsonl", [*listed, copy, other_answer]), split_by="repo"))
    assert evaluated(data) == held and trained(data) == set(range(400)) - held | {999}


def test_of_a_document_that_is_held_out_in_part_only_that_part_is_masked():
    text = "".join(f"<{n}>" for n in range(1000))
    sources = {"a": Text(write("a.txt", text)), "b": Text(write("b.txt", text), val_path=write("c.txt", "<1000>"))}
    data = made(sources, stride=100)
    assert not evaluated(data) & trained(data) and len(trained(data)) > 950


def test_a_document_with_and_without_eos_overlaps_only_at_the_edge_of_its_tail():
    path = write("a.txt", "".join(f"<{n}>" for n in range(1000)))
    data = made({"a": Text(path), "b": Text(path, append_eos=False)}, stride=100)
    assert not evaluated(data) & trained(data) and len(trained(data)) > 950


@pytest.mark.parametrize("stream", [False, True])
def test_a_saved_data_set_and_its_own_file_cannot_be_matched_by_record_and_are_refused(stream):
    datasets.Dataset.from_list(list(map(record, range(300)))).save_to_disk("saved")
    with pytest.raises(ConfigError, match="Evaluation would see training data"):
        trained(made({"qa": QA(dataset="saved"), "text": Text("saved", stream=stream)}))
    assert_kept_apart(made({"qa": QA("saved"), "text": Text("saved", stream=stream)}), 300)


def test_a_data_set_and_a_selection_from_it_that_is_read_by_other_columns():
    whole = datasets.Dataset.from_list(list(map(record, range(400))))
    assert_kept_apart(made({"qa": QA(dataset=whole.shuffle(0).select(range(300))), "text": Text(dataset=whole)}), 400)


def test_a_file_that_two_sources_divide_differently_is_all_overlap():
    write("a.txt", "\n".join(record(n)["text"] for n in range(300)))
    with pytest.raises(ConfigError, match='in source "lines", .*a.txt is val data, but in source "whole"'):
        made({"whole": Text("a.txt"), "lines": Text("a.txt", document="line")}).prepare_data()


def test_a_source_with_no_weight_may_hold_anything():
    source = Mix(
        {"a": Text(records("a.jsonl", 300), val_path=records("b.jsonl", 300, 320)), "b": Text("b.jsonl")},
        weights={"a": 1, "b": 0},
    )
    assert_kept_apart(made(source), 320)


def test_tokenized_rows_are_known_by_their_prompts():
    def row(n, answer):
        return {"input_ids": [n] * 13 + [answer, answer], "completion_mask": [0] * 13 + [1, 1]}

    source = Tokenized(jsonl("a.jsonl", (row(n, n) for n in range(20))), val_path=jsonl("b.jsonl", [row(5, 99)]))
    counts = [batch["num_targets"] for batch in module(source, seq_len=16).train_dataloader()]
    assert counts == [2] * 5 + [1] + [2] * 14  # a row keeps its last target


@pytest.mark.parametrize("pack", [False, True])
def test_a_masked_pair_has_no_targets_and_is_not_counted(pack):
    listed = [{"prompt": f"{n:050}", "chosen": f"a{n}", "rejected": f"b{n}"} for n in range(30)]
    source = Pairs(
        jsonl("a.jsonl", listed), val_path=jsonl("b.jsonl", [listed[1] | {"chosen": "c"}, listed[14]]), pack=pack
    )
    data = module(source, seq_len=250, batch_size=3)
    assert sorted(sides(data)) == sorted((f"a{n}|", f"b{n}|") for n in range(30) if n not in (1, 14))
    data.setup("fit", accumulate=5)
    step = list(data.train_dataloader())[:5]
    assert {batch["loss_divisor"] for batch in step} == {sum(batch["num_pairs"] for batch in step) / 5}


@pytest.mark.parametrize("options", [{}, {"isolate_documents": True}, {"stride": 24}])
@pytest.mark.parametrize("stream", [False, True])
def test_the_divisor_follows_the_masks_through_phases(options, stream):
    source = Text(parts(), val_path=records("held.jsonl", 0, 400, 13), stream=stream)
    data = made(source, seq_len=32, phases=[{"after_tokens": 0, "seq_len": 8}, {"after_tokens": 9000}], **options)
    data.setup("fit", accumulate=2)
    batches = list(data.train_dataloader())[:80]
    assert all((batch["targets"] >= 0).any(1).all() for batch in batches)
    assert min(batch["num_targets"] / batch["targets"].numel() for batch in batches) < 0.9
    for step in zip(batches[::2], batches[1::2]):
        assert {batch["loss_divisor"] for batch in step} == {sum((b["targets"] >= 0).sum().item() for b in step) / 2}


def test_workers_copies_the_cache_and_trace_give_the_same_masks(monkeypatch):
    source = Text(parts(), val_path=records("held.jsonl", 0, 400, 16))
    expected = plain(made(source).train_dataloader())
    monkeypatch.setattr("lm_datamodule.encoding.encoded._WORTH_KEEPING", 1)
    (data := made(source, num_workers=1)).prepare_data()
    assert plain(pickle.loads(pickle.dumps(made(source))).train_dataloader()) == expected
    assert plain(pickle.loads(pickle.dumps(data)).train_dataloader()) == expected
    assert [row.targets for row in made(source).trace(3)] == expected[3]["targets"]


def test_an_export_leaves_masked_documents_out():
    made(Text(records("a.jsonl", 100), val_path=records("b.jsonl", 0, 100, 20))).export("out")
    exported = LMDataModule.from_config("out/data.yaml").source
    assert text_of(exported) == "".join(record(n)["text"] + "|" for n in range(100) if n % 20)


@pytest.mark.parametrize("stream", [False, True])
def test_evaluation_may_change_at_a_resume_with_one_warning_if_it_may_have_trained(stream):
    source = Text(parts(), stream=stream)
    trained(data := made(source), 3)
    state, following = data.state_dict(), rows(itertools.islice(data.train_dataloader(), 5))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The steps before")
        if not stream:
            (clean := made(source, eval_sets={"new": Text(records("new.jsonl", 500, 510))})).load_state_dict(state)
            clean.setup("fit")
        (data := made(source, eval_sets={"seen": Text(records("seen.jsonl", 9))})).load_state_dict(state)
        with pytest.warns(UserWarning, match='may have trained on .*seen.jsonl is in the evaluation set "seen"'):
            data.setup("fit")
        (again := made(source, eval_sets=data.options.eval_sets)).load_state_dict(data.state_dict())
        assert rows(itertools.islice(again.train_dataloader(), 5)) == following
    assert not trained(again) & evaluated(again)


def random_source(rng, name):
    """It has 100 documents at least: a tail may start inside a document, whose start then trains."""
    files = [f"parts/{number}.jsonl" for number in sorted(rng.sample(range(12), rng.randint(5, 12)))]
    options = {"filters": [["n", "<", 280]]} if rng.random() < 0.3 else {}
    if rng.random() < 0.3:
        options[rng.choice(["val_path", "test_path"])] = jsonl(f"{name}.jsonl", map(record, rng.sample(range(250), 2)))
    options["pack"] = rng.random() < 0.5
    kind = rng.choice(["text", "text", "qa", "chat"])
    if kind == "text":
        template = rng.choice([None, "{n}. {text}", "{question} {answer}"])
        return Text(files, template=template, stream=rng.random() < 0.5, **options)
    if kind == "qa":
        return QA(files, template=rng.choice([None, "{n}. {question} "]), **options)
    return Chat(files, chat_template=PLAIN_CHAT, **options)


@pytest.mark.filterwarnings("ignore:The steps before the checkpoint")
def test_in_a_random_mix_no_document_is_both_evaluated_and_trained():
    parts(12, 25)
    refused = masked = 0
    for seed in range(24):
        rng = random.Random(seed)
        sources = {name: random_source(rng, f"{name}{seed}") for name in "abc"[: rng.randint(1, 3)]}
        options = {"val_fraction": 0.01, "seed": seed, "isolate_documents": rng.random() < 0.3}
        if rng.random() < 0.3:
            options["eval_sets"] = {"set": QA(jsonl(f"set{seed}.jsonl", [record(rng.randrange(300))]))}
        try:
            data = made(sources, **options)
            assert evaluated(data) and not evaluated(data) & trained(data, 60), seed
            later = made(sources | {"added": random_source(rng, f"added{seed}")}, **options)
            later.load_state_dict(data.state_dict())
            assert evaluated(later) >= evaluated(data) and not evaluated(later) & trained(later, 80), seed
            masked += "masked in training" in str(later.summary())
        except ConfigError as error:
            assert "Over a tenth" in str(error), seed
            refused += 1
    assert masked > 12 and refused < 4
