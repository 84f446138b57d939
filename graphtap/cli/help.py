"""The headings under which `--help` lists a command's options."""

from __future__ import annotations

import click

# A command has a heading if it has the heading's first option. An option goes under the first
# such heading that lists it, and under "Options" if there is none.
_HEADINGS = {
    "Tensors": "--compute --select --patch --reduce --channel-axis --no-outputs --max-memory",
    "Output": "--output --json --csv --all --save-graph",
    "Inputs": "--dim --input --text --chat --tokenizer",
    "Images": "--preprocess --mean --std --bgr",
    "Gradients": "--grad --loss --labels --grad-parameters --per-sample",
    "Data set": "--data --labels --batch-size --text-column --sample-rate --skip-bad --samples",
    "Runs over a data set": (
        "--shard --dtype --overwrite --save-metrics --save-masks --workers --scheduler"
    ),
    "Training": (
        "--validation --validation-labels --loss --class-weights --augment --head --scores "
        "--budget --seed --epochs --lr --optimizer --weight-decay --momentum"
    ),
    "Generating and streaming": "--generate --temperature --top-k --top-p --seed --force --state",
    "Device": "--device --provider --provider-option --no-device-check --custom-ops --tf32",
    "MXNet": "--engine --weights --epoch --shape --random-weights",
    "Model B alone": (
        "--device-b --provider-b --provider-option-b --engine-b --weights-b --epoch-b"
    ),
}


def format_options(
    command: click.Command, ctx: click.Context, formatter: click.HelpFormatter
) -> None:
    """Write a command's options under headings, in place of `click.Command.format_options`."""
    records = {
        max(option.opts, key=len): record
        for option in command.get_params(ctx)
        if isinstance(option, click.Option) and (record := option.get_help_record(ctx))
    }
    help_record, sections = records.pop("--help"), {}
    for heading, text in _HEADINGS.items():
        flags = text.split()
        if flags[0] in records:
            sections[heading] = [records.pop(flag) for flag in list(records) if flag in flags]
    own = {"Options": [*records.values(), help_record]}
    for heading, rows in (own | sections if records else sections | own).items():
        with formatter.section(heading):
            formatter.write_dl(rows)
