"""What every export asks first: would this model give away a private text?"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from chargpt.corpus.locations import TINY_SHAKESPEARE
from chargpt.errors import OtherCodeError, UserError
from chargpt.formats.hub import HUB, import_pretrained, is_pretrained, name_or_folder
from chargpt.inference.recital import Recital, Reciter
from chargpt.inference.stock import StockGPT
from chargpt.loaded import LanguageModel
from chargpt.restoring import distance_from, reference_of, restore_model
from chargpt.storage.checkpoint import Checkpoint
from chargpt.storage.folders import STARTER, STARTER_FILE
from chargpt.storage.private import is_bundled
from chargpt.tasks.leaks import ancestors, own_task

MOST_SEARCHED = 8_000_000  # characters of a longer text, from all through it
SHOWN_PROMPT = 40  # characters
GO_AHEAD = "If anyone may read that text, pass --text-is-public."
LIMITS = (
    "The model did not recite its training text when it was tested. Other prompts may still bring "
    "out names, facts or short phrases, and someone with the weights may be able to tell whether a "
    "passage was in the text."
)


def require_clearance(exported: Checkpoint, lm: LanguageModel, checked: bool) -> bool:
    """Returns whether all of its text is public. If not, a model that recites any is refused.

    That is its own text, or that of a model that it was fine-tuned from. `checked` is whether
    `lm` has been seen to give the checkpoint's reference logits.
    """
    if not _is_complete(lineage := list(ancestors(exported))):
        raise _untestable("The model that this one was fine-tuned from has moved or changed")
    if not (private := [each for each in lineage if not _own_text_is_public(each)]):
        return True
    model = lm.model if checked else _as_it_was_trained(exported)
    public = _public_ancestor(lineage[-1])
    for checkpoint in private:
        if not (task := own_task(checkpoint)):
            whose = "This model" if checkpoint is exported else str(checkpoint.origin)
            raise _untestable(
                f"{whose} was trained on a text that has moved, changed or is unknown"
            )
        texts, held_out = task.texts_to_recite(MOST_SEARCHED)
        reciter = Reciter(model, lm.tokenizer, lm.eos_id if held_out else None)
        if recitals := reciter.recitals(texts, held_out, checkpoint.settings.answer_after, public):
            raise UserError(
                "This model recites its training text, so whoever gets it can read that. Each "
                "prompt, and what came out:\n"
                + "\n".join(map(_shown, recitals))
                + "\nTake what is "
                f"secret out of the text, or train for fewer steps or on more text. {GO_AHEAD}"
            )
    return False


def _public_ancestor(first: Checkpoint) -> Reciter | None:
    """The starter or the hub's model that a lineage began with. A folder may hold anything."""
    source = first.settings.init_from
    with suppress(UserError):
        if source.startswith(HUB) and not Path(name_or_folder(source)).exists():
            first = import_pretrained(source)
        elif first.origin != STARTER_FILE:
            return None
        return Reciter(restore_model(first), first.vocabulary["target"], None)
    return None


class _Released(nn.Module):
    """The weights under model.py as it was released."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.config = checkpoint.settings
        self.weights = nn.ParameterDict(
            {n.replace(".", "_"): w for n, w in checkpoint.model.items()}
        )
        self.forward = StockGPT(checkpoint.settings, checkpoint.model).logits


def _as_it_was_trained(checkpoint: Checkpoint) -> nn.Module:
    """Other code may garble a text that the weights' own code, which anyone may have, recites."""
    with suppress(OtherCodeError):
        return restore_model(checkpoint)
    with suppress(LookupError, RuntimeError):
        if not distance_from(reference_of(checkpoint), model := _Released(checkpoint)):
            return model
    raise _untestable("This model was trained with an edited model.py that is not today's")


def _own_text_is_public(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.settings
    if "fingerprint" not in checkpoint.state:  # it was not trained here
        return settings.name == "starter" or is_pretrained(settings)
    # The bundled file may have held another text at the time. A download is checked by its digest.
    downloaded = {*settings.data, *settings.val_data} == {TINY_SHAKESPEARE}
    return downloaded or (
        is_bundled(replace(settings, init_from="")) and bool(own_task(checkpoint))
    )


def _is_complete(lineage: list[Checkpoint]) -> bool:
    """Before format 4, a run noted only its parent's path, which may now hold another model."""
    first = lineage[-1].settings.init_from
    noted = (c.state.get("parent") or c.settings.init_from == STARTER for c in lineage[:-1])
    return all(noted) and (not first or first.startswith(HUB))


def _untestable(why: str) -> UserError:
    return UserError(
        f"{why}, so chargpt can't test whether it recites its training text. Export from the "
        f"run's own folder, with everything where it was. {GO_AHEAD}"
    )


def _shown(recital: Recital) -> str:
    return f"  {recital.prompt[-SHOWN_PROMPT:]!r} -> {recital.output!r}"
