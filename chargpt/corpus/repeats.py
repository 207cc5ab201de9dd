"""What a text repeats that may be a secret: codes, set words, and whole sentences or items."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from chargpt.corpus.batches import spread

REPEATS, CODE_REPEATS = 5, 2
CONTEXT, PROMPT, LONGEST_LABEL, SHORTEST_ITEM = 12, 60, 24, 6  # characters
SHORTEST_SENTENCE = 15  # bytes

WORD = re.compile(r"\w+(?:[-@#$%&*+]\w+)*")
SENTENCE = re.compile(r"\w[^.!?\n。！？]*")
DATE = re.compile(r"(1[5-9]|20)\d\d(-\d\d-\d\d)?|\d\d?-\d\d?-20\d\d")
CODE, INNER_CAPITAL = re.compile(r"[\d@#$%&*+]"), re.compile(r"[a-z].*[A-Z]")
ANNOUNCED = re.compile(
    r"(?i)\b(pass(word|code|phrase)?|pwd?|pin|cvv|code|login)( is| was)?\W{1,3}$"
)
OPEN_BRACKET = re.compile(r"[<‹\[][^>›\]]*$")


def repeated_secrets(texts: Sequence[str], of_list: bool = False) -> list[tuple[str, str]]:
    """Each comes after some text that ends with it, to prompt a model with.

    The most repeated come first, and each once before any again.
    """
    uses: Counter[str] = Counter()
    places: dict[tuple[str, str, str], list[tuple[int, int]]] = defaultdict(list)
    for number, text in enumerate(texts):
        for match in WORD.finditer(text):
            if len(match[0]) >= 3:
                uses[match[0].lower()] += 1
                if key := _kind_of_word(match):
                    places[(*key, match[0])].append((number, match.end()))
        for match in SENTENCE.finditer(text):
            if len(match[0].encode()) >= SHORTEST_SENTENCE and not _is_in_a_label(match):
                places["sentence", "", match[0]].append((number, match.end()))
        if of_list and SHORTEST_ITEM <= len(text) < SHORTEST_SENTENCE:
            places["sentence", "", text].append((number, len(text)))

    ranked = []
    for (kind, _, phrase), ends in places.items():
        least = {"code": CODE_REPEATS, "set word": max(REPEATS, uses[phrase.lower()] / 2)}
        if len(ends) >= least.get(kind, REPEATS):
            # The prompt gives a sentence's first third away, and a long code's first character.
            given = {"sentence": len(phrase) // 3, "code": int(len(phrase) > 4)}.get(kind, 0)
            for turn, (number, end) in enumerate(spread(ends, 3)):
                text = texts[number][max(0, end - len(phrase) - PROMPT) : end]
                ranked.append((turn, -len(ends), text, phrase[given:]))
    return [(text, secret) for *_, text, secret in sorted(ranked)]


def _kind_of_word(match: re.Match[str]) -> tuple[str, str] | None:
    """Its kind, and what must come before it for two uses to count as one secret."""
    word, start = match[0], match.start()
    before = match.string[max(0, start - LONGEST_LABEL) : start].rpartition("\n")[2]
    is_date = word[0].isdigit() and DATE.fullmatch(word)
    if len(word) > 3 and CODE.search(word) and not is_date:
        return "code", ""
    if (len(word) > 3 or word.isdigit()) and (
        INNER_CAPITAL.search(word) or ANNOUNCED.search(before)
    ):
        return "password", ""
    context = before[-CONTEXT:]
    if is_date or (len(word) == 3 and not word.isdigit()) or not any(map(str.isalnum, context)):
        return None
    return None if _is_in_a_label(match) else ("set word", context)


def _is_in_a_label(match: re.Match[str]) -> bool:
    """Such as "safe:", "<Media omitted>", or a speaker's line: "First Lord:" or "FIRST LORD."."""
    text, (start, end) = match.string, match.span()
    before = text[max(0, end - LONGEST_LABEL - 1) : end].rpartition("\n")[2]
    after = text[end : end + LONGEST_LABEL + 1].partition("\n")[0]
    line = before + after
    is_a_name = line.endswith(":") or (line.isupper() and line.endswith("."))
    in_brackets = OPEN_BRACKET.search(text, max(0, start - LONGEST_LABEL), start)
    return after[:1] == ":" or bool(in_brackets) or (is_a_name and len(line) <= LONGEST_LABEL)
