"""Every setting of a run, with its type, range and help. The model's come from model.py."""

import difflib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, fields, make_dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from chargpt.architectures.encoder_decoder import StackConfig
from chargpt.corpus.reading import Reading, Template
from chargpt.corpus.textfile import parse_encoding
from chargpt.errors import UserError
from chargpt.model import GPTConfig, LayerConfig, setting

Config = TypeVar("Config", bound=LayerConfig)
CHOOSABLE = (
    *("task", "val_fraction", "n_layer", "n_head", "n_embd", "block_size", "ngram_rows", "dropout"),
    *("max_iters", "batch_size", "learning_rate", "muon_lr_scale", "weight_decay", "eval_interval"),
    *("short_context_fraction", "embedding_lr_scale", "decay_fraction", "eval_tokens"),
    *("ngram_weight_decay", "init_from", "attention_window", "wide_ngrams", "word_rows", "copying"),
    "batch_tokens",
)
FROM_THE_TEXT = ("vocab_size", "word_starts")  # fields of GPTConfig that nobody sets
SEE_HELP = " `python train.py --help` lists them."
BY_PASSES = (
    " A run's length is --max-iters steps, or --max-minutes. `chargpt data`, with the same flags, "
    "says how many steps make one pass over your text: multiply that by the passes that you want."
)


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    task: Literal["text", "lines", "pairs", "points"] = setting(
        "text", "The kind of data: running text, a list, pairs of texts, or toy sets of points."
    )
    data: tuple[str, ...] = setting(("builtin:shakespeare",), "The files or folders to learn from.")
    val_data: tuple[str, ...] = setting(
        (), "Files to validate on, so that none of the data is held out."
    )
    column: tuple[str, ...] = setting((), "The column or JSON field to read. Pairs take two.")
    separator: str = setting("", r"Cut the files into items at this text. \n\n is a blank line.")
    template: str = setting("", "Build an item from each row's columns, as in '{mood}: {text}'.")
    whole_files: bool = setting(False, "Make each file one item, such as a poem.")
    answer_after: str = setting("", "Learn only what follows this text in an item, such as =.")
    raw: bool = setting(False, "Learn files as they stand, with any markup or licence.")
    legacy_reading: bool = setting(False, "Internal: it marks a run in checkpoint format 1.")
    legacy_folders: bool = setting(False, "Internal: it marks a run in checkpoint format 2.")
    encoding: str = setting("auto", "The files' encoding, such as cp1252 or utf-8:replace.")
    tokenizer: Literal["char", "byte", "bpe", "whitespace"] = setting(
        "char", "What a token is: a character, a byte, a subword, or for pairs a word."
    )
    vocab_size: int = setting(0, "How many subwords bpe learns. 0 means 1,024.", high=2**18)
    target_tokenizer: Literal["char", "whitespace"] = setting(
        "char", "What a token is in a pair's target."
    )
    header: Literal["auto", "yes", "no"] = setting(
        "auto", "Whether a table's first row names its columns."
    )
    strip_stress: bool = setting(False, "In a pronouncing dictionary, read AH0 and AH1 as AH.")
    val_fraction: float = setting(
        0.1, "The share of the data that is held out for validation.", low=1e-6, high=0.9
    )
    val_split: Literal["end", "spread"] = setting(
        "end", "Hold out the end of a text, or parts from all through it."
    )
    val_items: int = setting(0, "Hold out at most this many items or pairs. 0 is no limit.")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: str = setting(
        "muon", "The rule that moves the weights: muon, adamw, or another in train.py."
    )
    learning_rate: float = setting(
        0.004, "How far a step moves the weights, at the peak of the schedule.", high=1e30
    )
    muon_lr_scale: float = setting(5.0, "Muon's learning rate, as a multiple of learning_rate.")
    embedding_lr_scale: float = setting(
        1.0, "The embeddings' learning rate, as a multiple of learning_rate."
    )
    weight_decay: float = setting(
        0.1, "How strongly each step shrinks the matrices, against overfitting.", high=100
    )
    ngram_weight_decay: float = setting(0.3, "The weight decay of the hashed tables.", high=100)
    ngram_fade: float = setting(
        0.0, "More decay for those tables, the more often the run reads its text.", high=100
    )
    beta1: float = setting(
        0.9, "The momentum: how much of its last direction a step keeps.", high=0.9999
    )
    beta2: float = setting(
        0.95, "How long AdamW remembers the size of the gradients.", high=0.999999
    )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(OptimizerSettings):
    max_iters: int = setting(1000, "How many steps to train for.")
    max_minutes: float = setting(0.0, "Train for this long, in place of max_iters. 0 is off.")
    batch_size: int = setting(
        8, "How many examples go through the model at once. With 0, batch_tokens sets it."
    )
    batch_tokens: int = setting(2048, "A batch's size, as a number of tokens.", low=1)
    gradient_accumulation_steps: int = setting(1, "How many such batches make one step.", low=1)
    tuned_blocks: int = setting(0, "Train only this many of a GPT's last blocks. 0 is everything.")
    short_context_fraction: float = setting(
        0.0, "The share of the run, at its start, that uses shorter and cheaper windows.", high=1
    )
    warmup_iters: int = setting(0, "The learning rate rises to its peak over this many steps.")
    schedule: Literal["linear", "cosine"] = setting(
        "linear", "The shape of the learning rate's fall."
    )
    decay_fraction: float = setting(
        1.0, "The share of the run, at its end, in which the learning rate falls.", high=1
    )
    pace: tuple[int, ...] = setting(
        (), "Internal: the steps that auto took, so that its run can be repeated."
    )
    min_lr_ratio: float = setting(0.0, "The last learning rate, as a share of the peak.", high=1)
    grad_clip: float = setting(
        1.0, "A gradient that is larger than this is shrunk to it. 0 is off."
    )
    seed: int = setting(
        1337, "It decides the first weights, the order of the batches, and dropout.", high=2**63 - 1
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    name: str = setting(
        "run", "The name of the run's folder under checkpoints/; usually the preset's."
    )
    out_dir: str = setting("", "The run's folder, in place of a new one under checkpoints/.")
    init_from: str = setting(
        "",
        "Start from a run, a checkpoint, builtin:starter, hf:NAME on the hub, or none.",
    )
    choose: tuple[str, ...] = setting(
        (), "The settings that auto chooses, unless you give them.", choices=CHOOSABLE
    )
    tuned_size: int = setting(
        0, "How many characters the config suits. Far from that, a run suggests auto.", high=2**62
    )
    eval_interval: int = setting(
        250, "The steps between evaluations. With 0, only the first and last are made."
    )
    eval_passes: float = setting(
        0.0, "On a short text, also evaluate after this many passes over it. 0 is off."
    )
    eval_tokens: int = setting(
        131072, "Until the end, an evaluation scores at most this many tokens. 0 is all."
    )
    log_interval: int = setting(10, "The steps between lines of the log.", low=1)
    checkpoint_interval: int = setting(
        0, "The steps between extra saves. Every evaluation saves too."
    )
    sample_tokens: int = setting(
        160, "The length of each evaluation's sample. 0 is off.", high=10**6
    )
    patience: int = setting(0, "Stop after this many evaluations with no new best. 0 is off.")
    tensorboard: bool = setting(False, "Also log for TensorBoard (needs the tensorboard extra).")
    device: str = setting("auto", "Where to train: auto, cpu, mps (Apple's GPU), cuda or cuda:N.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "The precision of the arithmetic. Weights are always float32."
    )
    compile: bool = setting(
        False, "Use torch.compile, which is slow to start but may speed up a GPU."
    )
    fast_kernels: bool = setting(True, "On a CPU, swap slow PyTorch operations for equivalents.")


def _with_gpt_fields(shared: type) -> type:
    """A field that someone adds to GPTConfig, and not to LayerConfig, is a setting too."""
    kinds, known = get_type_hints(GPTConfig), {*FROM_THE_TEXT, *get_type_hints(shared)}
    added = [(f.name, kinds[f.name], copy(f)) for f in fields(GPTConfig) if f.name not in known]
    return make_dataclass("ModelSettings", added, bases=(shared,), frozen=True, kw_only=True)


if TYPE_CHECKING:
    ModelSettings = StackConfig
else:
    ModelSettings = _with_gpt_fields(StackConfig)


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings, TrainingSettings, ModelSettings, DataSettings):
    """Constructing one checks it, and reports all its problems at once."""

    def __post_init__(self) -> None:
        checked, problems = _check(asdict(self))
        _refuse(problems)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "Settings":
        checked, problems = _check(values)
        _refuse(problems)
        return cls(**checked)

    @property
    def reading(self) -> Reading:
        return Reading(
            self.encoding,
            self.column,
            self.header,
            self.separator,
            self.raw,
            items=self.task == "lines",
            pairs=self.task == "pairs",
            lexicon=self.target_tokenizer == "whitespace",
            template=self.template,
            whole_files=self.whole_files,
            answers=bool(self.answer_after),
        )

    def model_config(self, kind: type[Config], **sizes: Any) -> Config:
        names = {field.name for field in fields(kind)} - {*sizes, *FROM_THE_TEXT}
        return kind(**{name: getattr(self, name) for name in names}, **sizes)


FIELDS = {field.name: field for field in fields(Settings)}
for _name, _kind in get_type_hints(Settings).items():
    FIELDS[_name].type = _kind  # model.py's are strings until now
# What a checkpoint's weights depend on, so neither resuming nor fine-tuning can change it.
ARCHITECTURE = (
    *(field.name for field in fields(ModelSettings) if field.name not in ("dropout", "init")),
    "tokenizer",
    "target_tokenizer",
)


def declared(name: str) -> Mapping[str, Any]:
    """A setting's help, range and choices. A plain field added to model.py has the usual ones."""
    return FIELDS[name].metadata or setting(None, "").metadata


def choices(name: str) -> tuple[str, ...]:
    kind, listed = FIELDS[name].type, declared(name)["choices"]
    return get_args(kind) if get_origin(kind) is Literal else tuple(listed)


def suggestion(word: str, known: Any) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean {close[0]}?" if close else ""


def _refuse(problems: list[str]) -> None:
    if len(problems) > 1:
        raise UserError("\n  - ".join([f"{len(problems)} problems with the settings:", *problems]))
    if problems:
        raise UserError(problems[0])


def _check(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    checked: dict[str, Any] = {}
    problems = []
    for name, value in values.items():
        if name not in FIELDS:
            hint = (
                BY_PASSES if re.search("epoch|^(max_)?passes", name) else suggestion(name, FIELDS)
            )
            problems.append(f"There is no setting {name!r}.{hint or SEE_HELP}")
            continue
        try:
            checked[name] = _check_value(name, value)
        except ValueError as error:
            problems.append(f"{name} must be {error}, not {value!r}.")
    cut = any(map(checked.get, ("separator", "whole_files", "answer_after")))
    if cut and checked.get("task", "text") == "text":
        checked["task"] = "lines"  # cutting text into items is what makes it a list
    elif checked.get("template") and "task" not in values:
        checked["task"] = "lines"  # --task text joins the records, as a chat's messages want
    defaults = {name: field.default for name, field in FIELDS.items() if name not in values}
    undecided = checked.get("choose", ())
    decided = {name: value for name, value in (defaults | checked).items() if name not in undecided}
    return checked, [*problems, *_conflicts({"task": checked.get("task", "text")} | decided)]


def _check_value(name: str, value: Any) -> Any:
    kind, limits = FIELDS[name].type, declared(name)
    if name in ("choose", "pace"):
        return _check_list(name, value if isinstance(value, list | tuple) else [value])
    if choices(name):
        if value not in choices(name):
            raise ValueError(f"one of {', '.join(choices(name))}")
    elif kind in (int, float):
        numeric = isinstance(value, int | float) and not isinstance(value, bool)
        wanted = f"{'a whole number' if kind is int else 'a number'} from {limits['low']:g}"
        if limits["high"] < 10**6 or (numeric and value > limits["high"]):
            wanted += f" to {limits['high']:,}" if kind is int else f" to {limits['high']:g}"
        else:
            wanted += " up"
        if not numeric or not limits["low"] <= value <= limits["high"]:
            raise ValueError(wanted)
        if kind is int and value != math.floor(value):
            raise ValueError(wanted)
        return int(value) if kind is int else float(value)
    elif kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
    elif kind is str:
        value = _spelled(value)
        if not isinstance(value, str) or "\0" in value:
            raise ValueError("text")
    elif kind != tuple[str, ...]:
        raise ValueError("declared in model.py as an int, a float, a bool, a str or a Literal")
    else:
        paths = [_spelled(path) for path in (value if isinstance(value, list | tuple) else [value])]
        if not all(path and isinstance(path, str) for path in paths):
            raise ValueError(
                "a name or a list of names" if name == "column" else "a path or a list of paths"
            )
        return tuple(paths)
    return value


def _check_list(name: str, values: Sequence[Any]) -> tuple[Any, ...]:
    if name == "choose" and not all(value in CHOOSABLE for value in values):
        raise ValueError(f"a list of some of {', '.join(CHOOSABLE)}")
    if name == "pace":
        whole = all(type(value) is int and value < 2**31 for value in values)
        if not whole or not all(a < b for a, b in pairwise([0, *values])):
            raise ValueError("a rising list of steps")
    return tuple(values)


def _spelled(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _conflicts(values: dict[str, Any]) -> Iterator[str]:
    """Problems beyond one value's range. Values that failed on their own are absent."""
    get = values.get
    if (width := get("n_embd")) and (heads := get("n_head")):
        if width % heads:
            yield f"n_head ({heads}) must divide n_embd ({width})."
        elif get("position") == "rotary" and width // heads % 2:
            yield f"Rotary positions need an even n_embd / n_head, not {width} / {heads}."
    if (shared := get("n_kv_head")) and get("n_head", shared) % shared:
        yield f"n_kv_head ({shared}) must divide n_head ({get('n_head')})."
    if shared and get("task") == "pairs":
        yield "n_kv_head is not for task pairs."
    if (task := get("task")) in ("pairs", "points") and get("tokenizer") in ("byte", "bpe"):
        yield f"tokenizer {get('tokenizer')} is only for task text or lines."
    if 0 < get("vocab_size", 0) <= 256:
        yield "vocab_size must be over 256: bpe starts with one token for each byte."
    if task and get("tokenizer") == "whitespace" and task != "pairs":
        yield "tokenizer whitespace is only for task pairs."
    if task and get("column") and len(values["column"]) != (2 if task == "pairs" else 1):
        yield "column takes two names for task pairs, the source first, and otherwise one."
    if get("raw") and (get("column") or task == "pairs"):
        yield "raw takes a file as it stands, so it can't be used with column, or for pairs."
    if get("separator") and task == "pairs":
        yield "separator cuts text into items. For a table's delimiter, begin it with sep=;"
    if get("whole_files") and (get("separator") or task in ("pairs", "points")):
        yield "whole_files can't be used with separator, or for pairs or points."
    if get("template") and (get("column") or get("raw") or task in ("pairs", "points")):
        yield "template can't be used with column or raw, or for pairs or points."
    for name in ("tuned_blocks", "answer_after"):
        if get(name) and task in ("pairs", "points"):
            yield f"{name} is for a GPT, and not for task {task}."
    if get("choose") and task in ("pairs", "points"):
        yield f"auto is for running text and lists. Task {task} has presets of its own: see --help."
    if task == "points" and get("causal") is False:
        yield "causal false is not for task points, which has no mask to drop."
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", get("device", "auto")):
        yield f"device must be auto, cpu, mps, cuda or cuda:N, not {get('device')!r}."
    if not re.fullmatch(r"[^/\\]*[^/\\.][^/\\]*", get("name", "run")):
        yield f"name must be usable as a folder's name, not {get('name')!r}."
    for name, parse in (("encoding", parse_encoding), ("template", Template)):
        if name in values and values[name] != FIELDS[name].default:
            try:
                parse(values[name])
            except UserError as error:
                yield str(error)
