"""The rule that picks a model and its training. Its numbers come from benchmarks/auto_sweep.py."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from chargpt.settings import Settings
from chargpt.tasks.base import Task
from chargpt.training.optimizers import table_decay


class Size(NamedTuple):
    n_layer: int
    n_embd: int
    window: int  # of attention
    step_tokens: int
    least_text: float  # with fewer training tokens than this, the size before does as well
    least_training: float  # and so it does, if there is no time to train on this many


# For running text. Tables and copying do much of the work, so these models are small.
TEXT_SIZES = [
    Size(1, 48, 64, 1024, 0, 0),
    Size(2, 48, 64, 2048, 1e4, 1e5),
    Size(2, 64, 64, 4096, 1e4, 4e5),
    Size(4, 96, 64, 4096, 1e5, 7e6),
    Size(4, 128, 64, 4096, 5e5, 1.5e7),
    Size(6, 160, 128, 8192, 2e6, 3e7),
    Size(6, 256, 128, 8192, 1e7, 1e8),
    Size(8, 384, 256, 16384, 2e7, 3e8),
]
LIST_SIZES = [
    Size(1, 48, 0, 340, 0, 0),
    Size(2, 48, 0, 512, 0, 0),
    Size(2, 64, 0, 512, 0, 1e5),
    Size(2, 96, 0, 1024, 0, 1.6e5),
    Size(4, 96, 0, 1024, 0, 1e6),
    Size(4, 128, 0, 1365, 6e5, 7e6),
    Size(6, 160, 0, 1365, 1e6, 1.5e7),
    Size(6, 256, 0, 2730, 5e6, 5e7),
    Size(8, 384, 0, 5460, 2e7, 2e8),
]
LONGEST_CONTEXT, CONTEXT_WITHOUT_WINDOW = 4096, 256
LARGE_ALPHABET = 1000  # such as Chinese: it wants a wider model
MOST_PASSES = 7  # more teach nothing, however the model is held back
FINE_TUNING_PASSES = 3
LEAST_STEPS = 200
LIST_ROWS = 16384  # in the n-gram tables of a list that is read only once or twice
LEAST_TUNING_STEPS = 40  # fewer don't teach a layout, however short the text
PRETRAINED_WIDTH, PRETRAINED_PASSES, LEAST_PRETRAINED_STEPS = 512, 1.5, 16
HIGHEST_TUNING_RATES = {"learning_rate": 0.001, "muon_lr_scale": 4.0, "embedding_lr_scale": 5.0}
TUNING_RATE, TUNING_STEP, TUNING_WIDTH = 0.0002, 256, 224  # the rate suits these tokens and width
TUNING_CONTEXT = 2048
LONGEST_ITEM = 2048
LONG_ITEMS = 128  # tokens, on average: such items, as poems are, train as running text does
MUON_RATE = 0.02
DECAY_IN_A_PASS = 0.7  # so that what is only seen once a pass has half faded by the next
TABLE_FADE = 2.3
MOST_TABLE_WEIGHTS = 1e7  # so that the model still fits in a page
MOST_VALIDATION = 100_000  # tokens; more would take time from training, and tell no more


class HeadStart(NamedTuple):
    """On text this familiar to the starter, it beats a new model."""

    least_familiarity: float
    least_passes: float  # if there is time for these
    most_text: float  # and the text has no more tokens than this


HEAD_STARTS = [
    HeadStart(0.5, 0, math.inf),  # English prose and chats
    HeadStart(0.4, 0, 2e6),  # plays, manuals, code
    HeadStart(0.2, 0.95 * FINE_TUNING_PASSES, 2e5),  # logs and tables with English words
]
LARGE_TEXT, LONG_TRAINING = 2e6, 1e7  # tokens: with more of both, a new model needs no head start


class Text(NamedTuple):
    """What the rule knows of the text."""

    tokens: int  # to train on
    alphabet: int
    item_length: float  # a list's mean; 0 for running text, and for long items
    long_items: float = 0  # their mean
    familiarity: float = 0  # the share of it that the starter expects
    novelty: float = 1  # the share of it that is no repeat


def text_of(task: Task) -> Text:
    mean = task.mean_item_length
    short, long = (mean, 0.0) if mean <= LONG_ITEMS else (0.0, mean)
    return Text(task.training_size, task.vocab_size, short, long, novelty=task.novelty())


def cost(size: Size, text: Text) -> float:
    """A token's share of a step, in multiplications: the blocks, attention and the head."""
    context = text.item_length or 2 * size.window
    width = _width(size, text)
    return width * (size.n_layer * (8 * width + context) + text.alphabet)


def largest_size(text: Text, work: float, step_limit: float = math.inf) -> Size:
    """`work` is the budget, in the unit of `cost`."""

    def fits(size: Size) -> bool:
        training = min(work / cost(size, text), step_limit * size.step_tokens)
        enough = min(size.least_training, (4 if text.item_length else 3) * text.tokens)
        return text.tokens >= size.least_text and training >= enough

    return list(filter(fits, LIST_SIZES if text.item_length else TEXT_SIZES))[-1]


def with_size(settings: Settings, size: Size, text: Text, processes: int = 1) -> Settings:
    given = {name: getattr(settings, name) for name in ("n_embd", "n_head")}
    heads = max(4 if text.item_length else 2, size.n_embd // 64)
    heads = heads if "n_head" in settings.choose else given["n_head"]
    width = 2 * heads * math.ceil(_width(size, text) / (2 * heads))  # rotary positions turn pairs
    if "n_embd" not in settings.choose:
        heads = next(n for n in range(heads, 0, -1) if n == 1 or given["n_embd"] % (2 * n) == 0)
    settings = chosen(settings, n_layer=size.n_layer, n_embd=width, n_head=heads)
    if text.item_length:  # a small text goes in small steps
        step_tokens = _within(256, text.tokens / 30, size.step_tokens)
        return _with_batch(settings, text, step_tokens, processes)

    rows = _table_rows(settings.n_embd, text, size)
    settings = chosen(settings, ngram_rows=rows, word_rows=rows, wide_ngrams=True)
    settings = chosen(settings, attention_window=size.window, copying=True)
    step_tokens = _within(128, min(text.tokens / 50, 4 * text.tokens**0.5), size.step_tokens)
    longest = LONGEST_CONTEXT if settings.attention_window else CONTEXT_WITHOUT_WINDOW
    if settings.answer_after:  # which needs all of its question
        context = settings.block_size
    elif text.long_items:  # `settings` has room for them whole, but the others are padded to that
        context = min(longest, settings.block_size, max(256, round(text.long_items)))
    else:  # a longer one has more to copy from, so a step has as few as it may
        batch = processes if "batch_size" in settings.choose else max(1, settings.batch_size)
        share = step_tokens / batch / settings.gradient_accumulation_steps
        context = min(longest, 64 * math.ceil(share / 64), text.tokens // 8)
    return _with_batch(chosen(settings, block_size=max(1, context)), text, step_tokens, processes)


def with_tuning_batch(settings: Settings, text: Text, processes: int = 1) -> Settings:
    room = text.tokens // 4 if settings.task == "text" else settings.block_size
    if not settings.answer_after:
        settings = chosen(settings, block_size=int(_within(1, room, TUNING_CONTEXT)))
    step_tokens = _tuning_step(text)
    if settings.attention_window and not (text.item_length or text.long_items):
        # The parent's context may be longer than a whole step should be.
        return chosen(settings, batch_size=0, batch_tokens=step_tokens)
    return _with_batch(settings, text, step_tokens, processes)


def _tuning_step(text: Text) -> int:
    """In tokens. Many small steps teach a short text's names better than a few large ones."""
    tokens = min(_within(TUNING_STEP, text.tokens / 120, 1024), text.tokens / 4)
    return 4 * math.ceil(tokens / 4)  # so that it can be cut into short windows


def passes_for_starter(text: Text) -> tuple[float, float] | None:
    """With time for between these many passes, it is the better start. None if it never is."""
    for start in HEAD_STARTS:
        if text.familiarity >= start.least_familiarity and text.tokens <= start.most_text:
            most = LONG_TRAINING / text.tokens if text.tokens > LARGE_TEXT else math.inf
            return start.least_passes, most
    return None


def _with_batch(settings: Settings, text: Text, step_tokens: float, processes: int) -> Settings:
    examples = step_tokens / min(
        text.item_length or text.long_items or math.inf, settings.block_size
    )
    examples /= settings.gradient_accumulation_steps
    return chosen(settings, batch_size=max(processes, round(examples)))


def list_context(lengths: list[int]) -> int:
    """Room for every item but a freak, to whose length a batch would be padded."""
    usual = sorted(lengths)[len(lengths) * 19 // 20] if lengths else 0
    limit = _within(128, 4 * usual, LONGEST_ITEM)
    return 1 + max((length for length in lengths if length < limit), default=LONGEST_ITEM - 1)


def most_steps(settings: Settings, text: Text, steps_per_pass: float) -> int:
    """In one pass over a text that repeats itself, a model reads the same thing several times."""
    distinct_steps = text.novelty * steps_per_pass
    if not settings.init_from:
        return max(LEAST_STEPS, round(MOST_PASSES * distinct_steps))
    if settings.n_embd >= PRETRAINED_WIDTH:  # such a model begins to memorise at a second reading
        return max(LEAST_PRETRAINED_STEPS, round(PRETRAINED_PASSES * distinct_steps))
    return max(LEAST_TUNING_STEPS, round(FINE_TUNING_PASSES * distinct_steps))


def with_training(settings: Settings, text: Text, steps: int, steps_per_pass: float) -> Settings:
    """The more often the model will see its text, the more it must be kept from memorising."""
    if settings.init_from:  # the rates and decay below would wipe out what the model knows
        return _with_tuning(settings, text, steps, steps_per_pass)
    steps_per_pass *= text.novelty
    passes = steps / steps_per_pass
    muon_rate, rate = MUON_RATE, _within(0.004, 0.016 * (500 / steps) ** 0.4, 0.016)
    dropout = 0.13 * math.log(passes / MOST_PASSES)
    if text.item_length:
        muon_rate = _within(0.006, 0.0007 * steps_per_pass, MUON_RATE)  # gentle, on a tiny list
        rate = _within(0.004, 0.02 * (300 / steps) ** 0.7, 0.006) if muon_rate > 0.01 else 0.004
        dropout = 0.13 * math.log(passes / 3)
        if passes < 3 and text.alphabet < LARGE_ALPHABET:
            settings = chosen(settings, ngram_rows=LIST_ROWS)
    decay = DECAY_IN_A_PASS / muon_rate / steps_per_pass
    fading = table_decay(TABLE_FADE, rate, steps, steps_per_pass)
    return chosen(
        settings,
        dropout=round(_within(0, dropout, 0.4), 2),
        weight_decay=round(_within(0.05, decay, 2), 3),
        ngram_weight_decay=round(_within(0.03, fading, 0.3 if text.item_length else 5), 3),
        embedding_lr_scale=15.0 if text.alphabet < LARGE_ALPHABET else 25.0,
        decay_fraction=0.7 if text.item_length and passes <= 2 and steps <= 300 else 1.0,
        eval_tokens=16384 if passes > 2 else 4096,  # until it can overfit, the last step is best
        learning_rate=round(rate, 4),
        muon_lr_scale=round(muon_rate / rate, 2),
    )


def _with_tuning(settings: Settings, text: Text, steps: int, steps_per_pass: float) -> Settings:
    """In a long window, a model tells the kind of text from the context, and need not change.

    A page's sample has no context. Short windows teach it to begin with this text's voice.
    """
    rate = TUNING_RATE * max(1, _tuning_step(text) / TUNING_STEP) ** 0.5
    rate *= (TUNING_WIDTH / settings.n_embd) ** 2
    rate *= 1.5 if text.long_items else 1  # they are too few to teach their ends at less
    rate = min(rate, HIGHEST_TUNING_RATES["learning_rate"])
    rate *= min(1, most_steps(settings, text, steps_per_pass) / steps)  # if the user asks for more
    return chosen(
        chosen(settings, **HIGHEST_TUNING_RATES),
        learning_rate=float(f"{rate:.3g}"),
        weight_decay=0.05,
        ngram_weight_decay=0.06,
        short_context_fraction=0.8 if settings.task == "text" else 0.0,
        eval_tokens=8192,
        dropout=0.1 if steps > 1.2 * text.novelty * steps_per_pass else 0.0,
    )


def chosen(settings: Settings, **values: Any) -> Settings:
    """Whatever the user has set stays."""
    return replace(settings, **{name: values[name] for name in values if name in settings.choose})


def _table_rows(width: int, text: Text, size: Size) -> int:
    """Fewer n-grams share a row of a larger table, but each step must update all of it."""
    rows = min(max(4096, text.tokens / 8), 8 * size.step_tokens, MOST_TABLE_WEIGHTS / (3 * width))
    return 1024 * max(1, int(rows / 1024))


def _width(size: Size, text: Text) -> int:
    return size.n_embd if text.alphabet < LARGE_ALPHABET else 16 * round(size.n_embd / 12)


def _within(low: float, value: float, high: float) -> float:
    return min(high, max(low, value))
