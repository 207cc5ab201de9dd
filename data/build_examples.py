"""Write the files that docs/your-own-text.md uses to examples/, from the bundled Shakespeare."""

import csv
import json
import re
from itertools import pairwise
from pathlib import Path

CORPUS = Path(__file__).with_name("shakespeare.txt")
MOODS = {"?": "asking", "!": "shouting", ".": "calm"}  # a sentence's mood is only its last sign


def names(text: str) -> list[str]:
    """Words that have a capital in the middle of a sentence, and never go without one."""
    plain = set(re.findall(r"\b[a-z]+\b", text))
    found = set(re.findall(r"(?<=[a-z] )[A-Z][a-z]{2,}\b", text))
    return sorted(name for name in found if name.lower() not in plain)


def speeches(text: str) -> list[tuple[str, str]]:
    """Each speaker and their words, where no stage direction is among them."""
    found = re.findall(r"(?m)^([A-Z ]+)\.\n((?:.+\n)+)", text)
    return [(speaker, words.strip()) for speaker, words in found if "[" not in words]


def write_examples(folder: Path) -> None:
    text = CORPUS.read_text("utf-8")
    spoken = speeches(text)
    (folder / "speeches").mkdir(parents=True, exist_ok=True)
    (folder / "names.txt").write_text("\n".join(names(text)) + "\n", "utf-8")
    (folder / "candidates.txt").write_text("Valerio\nWwwkkk\nBrandmore\nZoë\n", "utf-8")
    sums = (f"{a}+{b}={a + b}\n" for a in range(100) for b in range(100))
    (folder / "sums.txt").write_text("".join(sums), "utf-8")

    with open(folder / "lines.csv", "w", newline="", encoding="utf-8") as file:
        short = (words for _, words in spoken if re.fullmatch(r"[^.?!\n]{12,}[.?!]", words))
        csv.writer(file).writerows([("text", "mood"), *((s, MOODS[s[-1]]) for s in short)])

    long = (words for _, words in spoken if 7 <= words.count("\n") <= 15)
    for number, words in enumerate(long):
        (folder / "speeches" / f"{number:04}.txt").write_text(words + "\n", "utf-8")

    with open(folder / "chat.jsonl", "w", encoding="utf-8") as file:
        for (_, cue), (speaker, reply) in pairwise(spoken):
            if speaker == "FALSTAFF" and len(cue + reply) < 500:
                turns = {"friend": cue, "Falstaff": reply}.items()
                messages = [{"role": who, "content": " ".join(s.split())} for who, s in turns]
                print(json.dumps({"messages": messages}), file=file)


if __name__ == "__main__":
    write_examples(Path("examples"))
