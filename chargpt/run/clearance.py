"""What every export asks first: would this model give away a private text?"""

from dataclasses import replace

from chargpt.errors import UserError
from chargpt.formats.gpt2 import HUB, is_pretrained
from chargpt.inference.recital import Recital, Reciter
from chargpt.loaded import LanguageModel
from chargpt.run.leaks import ancestors, own_task
from chargpt.storage.checkpoint import Checkpoint
from chargpt.storage.private import is_bundled
from chargpt.tasks.lines import LinesTask

MOST_SEARCHED = 8_000_000  # characters of a longer text, from all through it
SHOWN_PROMPT = 40  # characters
GO_AHEAD = "If anyone may read that text, pass --text-is-public."
LIMITS = (
    "Prompted with the starts of training passages, the model did not recite them. That does not "
    "rule out that other prompts or random sampling bring out names, facts or short phrases, or "
    "that someone with the weights can tell whether a given passage was in the text."
)


def learnt_from_public_text(checkpoint: Checkpoint) -> bool:
    lineage = list(ancestors(checkpoint))
    return _is_complete(lineage) and all(map(_own_text_is_public, lineage))


def refuse_if_it_recites(lm: LanguageModel) -> None:
    """Its own text, or that of a model that it was fine-tuned from."""
    if not _is_complete(lineage := list(ancestors(lm.checkpoint))):
        raise _untestable("The model that this one was fine-tuned from has moved or changed")
    for checkpoint in lineage:
        if _own_text_is_public(checkpoint):
            continue
        if not (task := own_task(checkpoint)):
            whose = "This model" if checkpoint is lm.checkpoint else str(checkpoint.origin)
            raise _untestable(
                f"{whose} was trained on a text that has moved, changed or is unknown"
            )
        if isinstance(task, LinesTask):
            count = len(task.train_items) * MOST_SEARCHED // task.training_size
            texts, held_out = task.train_items[: max(1, count)], task.val_items
        else:
            texts, held_out = list(task.training_text().passages(MOST_SEARCHED)), []
        reciter = Reciter(lm.model, lm.tokenizer, lm.mark if held_out else None)
        if recitals := reciter.recitals(texts, held_out):
            raise UserError(
                "This model recites its training text, so whoever gets it can read that. Each "
                "prompt, and what came out:\n"
                + "\n".join(map(_shown, recitals))
                + "\nTake what is "
                f"secret out of the text, or train for fewer steps or on more text. {GO_AHEAD}"
            )


def _own_text_is_public(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.settings
    if "fingerprint" in checkpoint.state:
        return is_bundled(replace(settings, init_from=""))
    return settings.name == "starter" or is_pretrained(settings)  # not trained here


def _is_complete(lineage: list[Checkpoint]) -> bool:
    first = lineage[-1].settings.init_from
    return not first or first.startswith(HUB)


def _untestable(why: str) -> UserError:
    return UserError(
        f"{why}, so there is no testing whether it recites its training text. Export from the "
        f"run's own folder, with everything where it was. {GO_AHEAD}"
    )


def _shown(recital: Recital) -> str:
    return f"  {recital.prompt[-SHOWN_PROMPT:]!r} -> {recital.output!r}"
