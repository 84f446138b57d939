"""`graphtap devices`."""

from __future__ import annotations

from dataclasses import asdict

import click

from graphtap.cli import output


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(as_json: bool) -> None:
    """List the devices that can be used, and what the others need."""
    from graphtap.engines.onnxruntime.devices import availability

    found = availability()
    if as_json:
        output.show_json([asdict(each) for each in found])
        return
    width = max(len(each.options) for each in found)
    for each in found:
        state = ("ready" if each.usable else "unavailable") + (
            f": {each.detail}" if each.detail else ""
        )
        output.show_notes([f"{each.options:{width}}  {state}"], "green" if each.usable else None)
