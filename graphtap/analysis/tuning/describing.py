"""Gives a model the classes and the preprocessing of the task that it is tuned for."""

from __future__ import annotations

from dataclasses import asdict, replace

from graphtap.analysis.tuning.head_replacement import AdaptedModel
from graphtap.analysis.tuning.task import Task
from graphtap.datasets.model_fit import holds_pixels
from graphtap.formats import editing
from graphtap.formats.description import CLASSIFICATION, MULTI_LABEL, REGRESSION
from graphtap.formats.source import Source
from graphtap.inputs import describing, images
from graphtap.inputs.class_names import class_names
from graphtap.model import Model


def described(adapted: AdaptedModel, task: Task, original: Source) -> Model:
    """The adapted model, with a description. `original` is the model that it was made from."""
    settings, has_images = task.data.preparation, task.reader.prepare.has_images
    given = None if settings.function else settings.preprocess
    if given is None and has_images:
        given = images.recipe_for(original)
    found = describing.of_inputs(original, given, settings.sizes)
    if not has_images and (settings.function or holds_pixels(task.data)):
        # The model has now learned from other pixels than its recipe would give.
        found = replace(found, images={})
    if (sound := task.reader.prepare.audio_recipe) is not None:
        found = replace(found, audio=asdict(sound))
    if settings.function:
        name = getattr(settings.function, "__name__", type(settings.function).__name__)
        found = replace(found, function=name)
        task.note(f"No file can hold the function {name}, so give it again when you use the model.")
    classes = task.data.classes or (
        class_names(original) if adapted.kept and not task.is_regression else ()
    )
    several = task.multi and task.outputs > 1
    found = replace(
        found,
        task=REGRESSION if task.is_regression else MULTI_LABEL if several else CLASSIFICATION,
        scores=adapted.output or adapted.scores,
        classes=list(classes),
        chat=settings.chat,
    )
    return Model(editing.with_description(adapted.source, found), adapted.model.runtime)
