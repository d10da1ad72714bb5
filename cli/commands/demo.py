"""`demo`: the same bursts without and with Carpool, side by side."""

from __future__ import annotations

from typing import Annotated

import typer

from ..options import Json

commands = typer.Typer()

_SIMULATED_REQUESTS = 500
_PAID_REQUESTS = 10


@commands.command()
def demo(
    requests: Annotated[
        int | None,
        typer.Option(
            ge=1,
            le=5000,
            help=f"In each burst. Default: {_SIMULATED_REQUESTS}, or {_PAID_REQUESTS} "
            "with --upstream.",
        ),
    ] = None,
    upstream: Annotated[
        str | None,
        typer.Option(
            help="A real provider's base URL. Its key: CARPOOL_UPSTREAM_KEY. Calls may cost money."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="The upstream's model for chat.")
    ] = None,
    embedding_model: Annotated[
        str | None, typer.Option(help="The upstream's model for embeddings.")
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Then keep simulated traffic going, for the dashboard.")
    ] = False,
    port: Annotated[
        int, typer.Option(ge=0, le=65535, help="The dashboard's. 0: any free one.")
    ] = 0,
    json: Json = False,
) -> None:
    """Compare bursts without and with Carpool. Needs no key.

    Runs real Kafka in a temporary folder, in front of a simulated, rate-limited provider. It does
    not read your settings or touch your data.
    """
    if upstream and not (model or embedding_model):
        raise typer.BadParameter("--upstream needs --model, --embedding-model or both.")
    if not upstream and (model or embedding_model):
        raise typer.BadParameter("--model and --embedding-model need --upstream.")
    if upstream and live:
        raise typer.BadParameter("--live would spend without end, so it takes no --upstream.")

    import asyncio
    from contextlib import suppress

    from ...workflows.demo.bursts import bursts_for, documents_burst
    from ...workflows.demo.comparison import comparing
    from .. import process
    from ..output.demo import print_results, print_savings

    if upstream:
        # Many models refuse a temperature.
        bursts = bursts_for(requests or _PAID_REQUESTS, model, embedding_model, temperature=None)
    else:
        bursts = bursts_for(requests or _SIMULATED_REQUESTS, "sim-chat", "sim-embed")
        bursts.append(documents_burst(requests or _SIMULATED_REQUESTS))

    def say(text: str) -> None:
        typer.echo(text, err=json)

    async def main() -> None:
        async with comparing(bursts, upstream=upstream, port=port, on_progress=say) as comparison:
            print_results(comparison, simulated=not upstream, as_json=json)
            if not (upstream or json):
                print_savings(comparison.totals)
            comparison.check()
            if live:
                url = comparison.url
                say(f"\nThe dashboard is at {url}/ on simulated traffic. Ctrl-C stops it.")
                with suppress(asyncio.CancelledError):
                    await comparison.callers.keep_sending()
            elif not upstream:
                say(
                    "\nWatch it on the dashboard:    carpool demo --live"
                    "\nUse it with a real provider:  carpool up --upstream URL"
                )

    process.run(main(), log_level="error")
