"""Chooses layers by evidence, and fine-tunes them.

Training needs no framework. The weights to train are patched into a tap as inputs, and the tap's
backward graph gives their gradients, so one compiled graph serves every step. The optimiser is
NumPy. What no trained weight can change is computed once for each sample, and kept.

`rank` scores layers as feature extractors from their pooled outputs, or scores blocks for
fine-tuning by training each for a few steps. `finetune` trains the blocks that are named. Left to
itself, it trains a large model whole, and a small one's best block.

In the order of the data's way:

- `task`: the labelled samples, in splits and batches. `task_data` fits them to the model,
  `task_labels` tells what their labels mean, `class_weights` weighs the classes, `sample_source`
  reads the samples, and `augmenting` flips and crops them.
- `candidates`: the layers to take features from, and the blocks of weights that can be trained.
- `features`: pools each candidate's output, and ranks it by a score from `transfer`.
- `head_replacement`: gives the model a last layer that fits the labels.
- `loss_function`: the loss of a batch and its gradient, as functions of the trained weights.
  `frozen_activations` keeps what those weights cannot change.
- `optimisers`: AdamW, SGD, and the average of recent weights. `learning_rates` chooses
  their rates, and `schedules` the epochs and how the rate changes.
- `trials` and `gradients`: rank blocks by short training runs, or by one pass of gradients.
- `trainer`: the loop over epochs. `describing` says in the model what it was tuned for.
- `ranking` and `training`: the entry points `gt.rank` and `gt.finetune`. `arguments` checks
  their numbers.
- `results`: what those two return.
"""

from graphtap.analysis.tuning.ranking import rank
from graphtap.analysis.tuning.training import finetune

__all__ = ["finetune", "rank"]
