"""What a checkpoint knows about its data, and what changed since."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lm_datamodule.base.errors import brief
from lm_datamodule.base.hashing import content_key
from lm_datamodule.resume.state import VERSION, is_of_a_mix, vocabulary_in
from lm_datamodule.sources.open_data import OpenData
from lm_datamodule.sources.opened import OpenSource
from lm_datamodule.sources.vocabulary import Vocabulary

Fingerprint = dict[str, Any]
"""All that decides one source's training rows and their order, with its "name" and the state "version" it is from.

The key of its order is hashed from "order_name". That is its name, unless it has joined a Mix since the run began.
"held_out" has the fingerprints of the evaluated splits that were kept out of its training.
"""

_LISTED_FILES = 100  # up to here, a state can say which file changed
_HASHES = ("tokenizer", "chat_template")
_RESULTS = ("checksum", "tokens", "rows", "targets")  # these follow from the files and options
_NO_INPUTS = (
    "order_name",
    "progress",
    "commit",
    "version",
    "evidence",
    "conventions",
    "held_out",
    "weights",
    "transform",
)

_ETAG_ADVICE = ", going by the server's ETags; if the tokens are the same, resume once from a copy at another path"


class Comparison(NamedTuple):
    """The sources that cannot go on from a state, by name, with the reasons in words."""

    changed: dict[str, list[str]]
    corrected: dict[str, str]
    """Their files and options are the same, but an earlier release made other rows of them."""
    grown: list[str]
    """The changed sources that have more files than they had."""


def fingerprints_of(data: OpenData) -> dict[str, Fingerprint]:
    """By member. Names of files play no part."""
    options, sources = data.options, data.source.members
    fingerprints = {}
    for name, member in data.members.items():
        train = member.train
        fingerprints[name] = {
            "name": data.source.stored_name(name),
            "order_name": data.source.stored_name(name),
            "version": VERSION,
            "conventions": data.conventions[name].stored(),
            "held_out": [held.fingerprint for held in data.held_out],
            "weights": data.source.planned_weights(name),
            **sources[name].fingerprint(),
            "files": _summary(train.indexed_corpus.contents),
            "evidence": {
                kind: {"scope": content_key(scope), **_summary(contents)}
                for kind, (scope, contents) in member.file_fingerprints.items()
            },
            "seq_len": options.seq_len,
            "shuffle": options.shuffle,
            "seed": options.seed if options.shuffle else None,
            **member.fingerprint,
            "tokens": train.tokens.size,
            "rows": train.rows.count,
        }
    return fingerprints


def _summary(contents: list[tuple[str, str]]) -> dict[str, Any]:
    digests = [digest for _, digest in contents]
    first = " ".join(digest[:8] for digest in digests[:_LISTED_FILES])
    return {"count": len(digests), "hash": content_key(digests), "first": first}


def compare(state: Mapping[str, Any], data: OpenData) -> Comparison:
    """A Mix's sources may come and go."""
    saved, vocabulary = {fingerprint["name"]: fingerprint for fingerprint in state["sources"]}, state["vocabulary"]
    now, found = fingerprints_of(data), Comparison({}, {}, [])
    common = (
        [] if data.vocabulary.agrees_with(*vocabulary_in(state)) else [vocabulary_change(vocabulary, data.vocabulary)]
    )
    if is_of_a_mix(state) and not data.source.is_mix:
        common.append("the source was a Mix and is now a single one")
    for name, new in now.items():
        old, member = saved.get(new["name"], new), data.members[name]
        correction = _correction(old, new, member)
        is_corrected = correction is not None
        if not common and _is_folder_corrected(old, new, member):
            counts = f"{old['files']['count']:,} training files became {new['files']['count']:,}"
            found.corrected[name] = (
                "Since the checkpoint was made, a folder's card and its subfolders have come to decide its splits. So "
                f"{data.source.about(name, f'{counts}, and a new pass starts')}. To go on as before, give the files "
                "that trained as a list in path."
            )
            continue
        problems = list(changed_inputs(old, new, member)) or ([] if is_corrected else _changed_results(old, new))
        if problems and old["version"] == 1 and member.whole_path:
            problems = list(changed_inputs(old, new, member))  # the tokenizer is not to blame for other tokens
            problems.append(f"that run read its folder whole, as path={member.whole_path!r} still does")
        elif problems and old["version"] == 2 and member.cardless_path:
            problems.append(f"that run passed over its folder's card, as path={member.cardless_path!r} still does")
        if not (problems or common) and member.train.groups is not None and "progress" in old:
            problems = list(filter(None, [member.train.groups.change_since(old["progress"])]))
        if problems and old.get("commit", new.get("commit")) != new.get("commit"):
            problems.append(f'that run read the data set as revision="{old["commit"]}" still does')
        if problems or common:
            found.changed[name] = common + [data.source.about(name, problem) for problem in problems]
            if new["files"]["count"] > old["files"]["count"]:
                found.grown.append(name)
        elif is_corrected and (old["rows"] != new["rows"] or (new.get("pack") and old["tokens"] != new["tokens"])):
            counts = f"{old['tokens']:,} tokens in {old['rows']:,} rows became {new['tokens']:,} in {new['rows']:,}"
            found.corrected[name] = (
                f"Since the checkpoint was made, {correction}. "
                f"So {data.source.about(name, f'{counts}, and a new pass starts')}."
            )
    return found


def vocabulary_change(saved: Mapping[str, Any], now: Vocabulary) -> str:
    return f"the vocabulary of the tokenizer or alphabet is another ({saved['size']} ids then, {now.size} now)"


def _correction(old: Fingerprint, new: Fingerprint, member: OpenSource) -> str | None:
    """Why the same files and options may give other tokens than they gave the release that wrote the state."""
    if later := [version for version in member.corrections if version >= old["version"]]:
        return member.corrections[min(later)]
    is_date_unknown = old["version"] < 3 and new["conventions"]["today"] is not None
    return "the date that the chat template prints has changed" if is_date_unknown else None


def _is_folder_corrected(old: Fingerprint, new: Fingerprint, member: OpenSource) -> bool:
    """Whether the same options now train on fewer files of a folder, since its splits are read otherwise."""
    if old["version"] != 2 or not member.is_divided or old["files"]["count"] <= new["files"]["count"]:
        return False
    then, now = (set(fingerprint["files"]["first"].split()) for fingerprint in (old, new))
    following = {key: new.get(key) for key in ("files", "evidence", "val_fraction", "test_fraction")}
    are_related = now < then or old["files"]["count"] > _LISTED_FILES
    return are_related and not any(changed_inputs(old | following, new, member))


def changed_inputs(old: Fingerprint, new: Fingerprint, member: OpenSource) -> Iterator[str]:
    ignored = (*_NO_INPUTS, *_RESULTS, *member.idle_options)
    keys = [key for key in old | new if old.get(key) != new.get(key) and key not in ignored]
    if "overlong" in keys and _is_same_fitting(old, new):
        keys.remove("overlong")
    if "stride" in keys and (old.get("stride"), new.get("stride")) == (old["seq_len"], new["seq_len"]):
        keys.remove("stride")
    decisive = [key for key in ("backend", "stream") if key in keys]  # all else follows from one of these
    for key in decisive[:1] or keys:
        if key == "files":
            yield _changed_files(old[key], member.train.indexed_corpus.contents)
        elif key in _HASHES:
            yield f"the {key} is another"
        else:
            yield f"{key} was {brief(old.get(key))} and is now {brief(new.get(key))}"
    if "files" in keys:
        return
    for kind, then in old.get("evidence", {}).items():
        now = new["evidence"].get(kind)
        if now is not None and now["scope"] == then["scope"] and now["hash"] != then["hash"]:
            yield _changed_files(then, member.file_fingerprints[kind].contents) + (
                _ETAG_ADVICE if kind == "etags" else ""
            )


def _is_same_fitting(old: Fingerprint, new: Fingerprint) -> bool:
    """`overlong` is None where it applies to no example. And in version 1, Chat's default was "truncate"."""
    ways = old.get("overlong"), new.get("overlong")
    return None in ways or (old["version"] == 1 and new["backend"] == "chat" and ways == ("truncate", "cut"))


def _changed_results(old: Fingerprint, new: Fingerprint) -> list[str]:
    if all(old[key] == new.get(key) for key in _RESULTS if key in old):
        return []
    counts = f"{old['tokens']:,} then, {new['tokens']:,} now"
    if old.get("transform") or new.get("transform"):
        cause = "the transform has changed or is not deterministic, or the tokenizer is another"
        return [f"{cause}: the same files give other tokens ({counts})"]
    if "tokenizer" not in new:
        return [f"the same files give other tokens ({counts})"]
    return [f"the tokenizer, or the release of its library, is another: the same files give other tokens ({counts})"]


def _changed_files(old: Mapping[str, Any], contents: list[tuple[str, str]]) -> str:
    listed = contents[:_LISTED_FILES]
    first = next((file for (file, digest), was in zip(listed, old["first"].split()) if digest[:8] != was), None)
    counts = f"{old['count']} files then, {len(contents)} now"
    return f"the data changed ({counts}{f'; the first that differs is {first}' if first else ''})"
